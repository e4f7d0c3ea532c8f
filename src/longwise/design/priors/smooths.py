"""Resolves the hierarchical prior of each smooth's weights."""

import numpy as np
import pandas as pd

from longwise.arrays import BoolArray, FloatArray, IntArray
from longwise.design.design import Design
from longwise.design.priors.events import HazardFamily
from longwise.design.priors.keys import ParameterLabel, PriorStatements, select_most_specific
from longwise.design.priors.scaling import (
    estimate_location_and_scale,
    find_informative_observations,
    iterate_predictors,
)
from longwise.model.structure import MAIN, Response
from longwise.priors.distributions import Distribution, HalfT
from longwise.priors.rules import PriorRules
from longwise.priors.structure import PriorNote, ScalarPrior, SmoothPrior

SMOOTH_KEY = "smooth_sd"
_LOGISTIC_NOISE_VARIANCE = 5.0  # 1 / (p (1 - p)) at p = 0.28


def mark_penalized_coefficients(design: Design) -> BoolArray:
    is_penalized = np.zeros(len(design.coefficients), bool)
    for smooth in design.smooths:
        is_penalized[smooth.coefficients] = True
    return is_penalized


def resolve_smooth_priors(
    design: Design, statements: PriorStatements, notes: list[PriorNote], rules: PriorRules
) -> tuple[SmoothPrior, ...]:
    """Return a prior for each of `design.smooths`. By default its sd is half-t on the outcome's scale."""
    if not design.smooths:
        return ()
    labels = [ParameterLabel(smooth.sd.outcome, smooth.sd.term) for smooth in design.smooths]
    statement_by_index = select_most_specific(statements.find(SMOOTH_KEY, dict(enumerate(labels))))
    priors = []
    for index, smooth in enumerate(design.smooths):
        scale, information = _measure_smooth(design, smooth.coefficients, rules)
        applies_to = f"sd of the weights of {f'{smooth.sd.group} {labels[index]}'.strip()}"
        if statement := statement_by_index.get(index):
            distribution = statement.resolve_scalar_prior(0, np.inf)
            if isinstance(distribution, Distribution) and not distribution.is_proper:
                raise statement.make_error(
                    "an improper prior can make the posterior improper. Give a proper one."
                )
            notes.append(statement.make_note(applies_to, distribution))
        else:
            distribution = HalfT(rules.effect_df, float(f"{scale:.3g}"))
            notes.append(PriorNote(SMOOTH_KEY, applies_to, str(distribution), default=True))
        priors.append(SmoothPrior(smooth.coefficients, ScalarPrior(distribution), scale, information))
    return tuple(priors)


def _measure_smooth(design: Design, coefficients: IntArray, rules: PriorRules) -> tuple[float, FloatArray]:
    """Return a plausible sd of the weights `coefficients`, and the approximate Fisher information of each."""
    for response, predictor_index, predictor in iterate_predictors(design):
        is_informative = find_informative_observations(response)
        columns = predictor.matrix[np.ix_(is_informative, np.isin(predictor.coefficients, coefficients))]
        if columns.any():
            scale = 1.0 if predictor_index else estimate_location_and_scale(response, rules)[1]
            squared_norms = (columns**2).sum(axis=1)  # they scale with a numeric `by`
            information = _estimate_information(design, response, predictor_index, columns, scale)
            return scale / float(np.sqrt(squared_norms[squared_norms > 0].mean())), information
    return 1.0, np.zeros(len(coefficients))


def _estimate_information(
    design: Design, response: Response, predictor_index: int, columns: FloatArray, scale: float
) -> FloatArray:
    """Approximate the information by a linear random-intercept model. It affects only the speed of mixing."""
    is_informative, predictor = find_informative_observations(response), response.predictors[predictor_index]
    if isinstance(response.family, HazardFamily):
        return response.y @ columns**2
    rows = design.records[response.table].row[response.records[is_informative]]
    subject_index = np.arange(len(rows))
    if design.subject and predictor.loadings:
        row_subjects = design.records[MAIN].frame.groupby(list(design.subject), observed=True).ngroup()
        subject_index = row_subjects.to_numpy()[rows]
    y, link = response.y[is_informative], response.family.link
    within_variance = _LOGISTIC_NOISE_VARIANCE / float(np.mean(response.data.get("trials", 1)))
    between_variance = scale**2 * bool(predictor.loadings)
    if (
        not predictor_index
        and link in ("identity", "log")
        and np.isfinite(y).sum() > predictor.matrix.shape[1]
    ):
        is_count, is_observed = response.family.support == "count", np.isfinite(y)
        working = y if link == "identity" else np.log(y + 0.5 * (np.nanmin(y) <= 0))
        working = (working - predictor.offset[is_informative])[is_observed]
        matrix = predictor.matrix[is_informative][is_observed]
        residuals = pd.Series(working - matrix @ np.linalg.lstsq(matrix, working)[0])
        by_subject = residuals.groupby(subject_index[is_observed])
        within_variance = float(np.nan_to_num(by_subject.var().mean(), nan=residuals.var()))
        between_variance = max(float(residuals.var()) - within_variance, 0.0)
        within_variance = max(within_variance, is_count / max(float(np.nanmean(y)), 1e-3), 1e-8 * scale**2)
    by_subject = pd.DataFrame(columns).groupby(subject_index)
    means, sizes = by_subject.transform("mean").to_numpy(), np.bincount(subject_index)[subject_index, None]
    within, between = (columns - means) ** 2, means**2 / (within_variance + sizes * between_variance)
    return (within / within_variance + between).sum(axis=0)
