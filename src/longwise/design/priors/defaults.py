"""Default priors of the standardised coefficients and effects, from `PriorRules` and the `standardised` keys."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from longwise.arrays import BoolArray
from longwise.design.design import Design
from longwise.design.priors.keys import ParameterLabel, PriorStatement, PriorStatements, select_most_specific
from longwise.design.priors.scaling import is_log_mean, iterate_predictors
from longwise.families.links import PROBABILITY_LINKS
from longwise.model.structure import Group, Predictor, Response
from longwise.priors.distributions import HalfT, Normal
from longwise.priors.rules import PriorRules

STANDARDISED = "standardised"


def get_default_coefficient_priors(
    design: Design, rules: PriorRules, indices: Collection[int]
) -> dict[int, Normal]:
    """Return a prior for each coefficient in `indices`. A shared coefficient gets the narrowest of its defaults."""
    intercepts = {index for index in indices if design.coefficients[index].term == "Intercept"}
    sds = {index: rules.intercept_sd if index in intercepts else rules.coefficient_sd for index in indices}
    for response, predictor_index, predictor in iterate_predictors(design):
        if not _has_log_link(response, predictor_index):
            continue
        members = sds.keys() & predictor.coefficients.tolist()
        for index in members:
            if index in intercepts:
                sds[index] = min(sds[index], rules.log_intercept_sd or math.inf)
            elif total_sd := rules.log_total_coefficient_sd:
                sds[index] = min(sds[index], _round_scale(total_sd / math.sqrt(len(members - intercepts))))
    return {index: Normal(0, sd) for index, sd in sds.items()}


def get_default_sd_priors(
    design: Design, rules: PriorRules, group: Group, is_fixed: BoolArray
) -> list[HalfT]:
    """Return a prior for the sd of each effect of `group`. `is_fixed` is a mask over the coefficients."""
    priors = [HalfT(rules.effect_df, rules.effect_scale)] * len(group.effects)
    for response, predictor_index, predictor in iterate_predictors(design):
        if group.name not in predictor.loadings:
            continue
        effect_count = sum(len(loading.effects) for loading in predictor.loadings.values())
        if rules.log_total_effect_scale and _has_log_link(response, predictor_index):
            prior = HalfT(
                rules.effect_df, _round_scale(rules.log_total_effect_scale / math.sqrt(effect_count))
            )
        elif (
            rules.binary_process_df
            and group.is_process
            and response.family.is_thresholded(predictor_index, response.data)
        ):
            other_count = _count_location_parameters(response, predictor, is_fixed) + effect_count - 1
            prior = _build_binary_process_prior(
                rules.binary_process_df + other_count, response.family.predictors[predictor_index].link
            )
        else:
            continue
        for index in predictor.loadings[group.name].effects:
            priors[index] = prior
    return priors


def _has_log_link(response: Response, predictor_index: int) -> bool:
    """Whether a predictor is the log of a mean, or of another parameter such as an sd."""
    if predictor_index:
        return response.family.predictors[predictor_index].link == "log"
    return is_log_mean(response, predictor_index)


def _build_binary_process_prior(df: float, link: str) -> HalfT:
    """Return the half-t whose density is proportional to c^-(df + 1), where c^2 = sd^2 + the link's variance.

    One binary value for each state barely separates the process from the logistic noise, so the likelihood is
    nearly constant when c and the predictor's k other parameters grow in proportion. Their volume grows as
    c^k, which dominates any fixed polynomial tail. Adding k to `df` cancels it, as if the k parameters had
    their priors on the population-averaged scale.
    """
    return HalfT(df, _round_scale(math.sqrt(PROBABILITY_LINKS[link].variance / df)))


def _count_location_parameters(response: Response, predictor: Predictor, is_fixed: BoolArray) -> int:
    cutpoint_count = sum(parameter.kind == "cutpoint" for parameter in response.parameters)
    return int(np.count_nonzero(~is_fixed[predictor.coefficients])) + cutpoint_count


def _round_scale(scale: float) -> float:
    """Round to the three significant figures that results display, so that the printed prior is the one used."""
    return float(f"{scale:.3g}")


def find_standardised_priors[Kind: (Normal, HalfT)](
    statements: PriorStatements,
    quantity: str,
    labels: Mapping[int, ParameterLabel],
    distribution_type: type[Kind],
) -> dict[int, tuple[PriorStatement, Kind]]:
    """Return the stated replacements for the defaults: the keys `standardised.QUANTITY`, by index in `labels`."""
    outcomes = {index: ParameterLabel(label.outcome, "") for index, label in labels.items()}
    priors = {}
    for index, statement in select_most_specific(
        statements.find(f"{STANDARDISED}.{quantity}", outcomes)
    ).items():
        if not isinstance(statement.prior, distribution_type):
            expected = "normal(sd=...)" if distribution_type is Normal else "half_t(df=..., scale=...)"
            raise statement.make_error(f"it takes {expected}, not {statement.text}.")
        priors[index] = statement, statement.prior
    return priors
