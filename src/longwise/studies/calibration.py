"""Simulation-based calibration: with parameters drawn from the prior, their ranks in the posterior are uniform."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import Design
from longwise.design.priors.draws import draw_values, find_fixed_parameters
from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError, LimitError, ModelError
from longwise.inference.settings import Settings
from longwise.model.parameters import flatten_values, list_parameters
from longwise.posterior.result import PreparedModel
from longwise.posterior.summary import build_label_frame
from longwise.priors.rules import PriorRules
from longwise.priors.structure import Priors
from longwise.simulation.values import format_parameter_label
from longwise.storage.checkpoints import TaskRecord
from longwise.studies import plots
from longwise.studies.ecdf_bands import EcdfBands
from longwise.studies.plan import CalibrationPlan
from longwise.studies.replicate import compile_sampler, fit_replicate, get_diagnostics
from longwise.studies.study import StudyResult, format_frequent_reasons, tabulate_replicates
from longwise.studies.trial import TrialSimulator, TrialSize, compute_digest
from longwise.tasks.runner import ERROR_KEY, make_task_rng

SIGNIFICANCE_LEVEL = 0.01
# A converged fit has an ESS of at least 400, so 99 evenly spaced draws are nearly independent.
RANKED_DRAWS = 99
MAX_REDRAWS = 100
_SIZE_LIMIT_REASON = "past the size limit"


class CalibrationStudy:
    def __init__(self, trial: TrialSimulator, plan: CalibrationPlan, settings: Settings) -> None:
        self._trial, self._settings, self._max_units = trial, settings, plan.most_units
        self.fit_count, self._size = (
            plan.replicates,
            TrialSize(plan.subjects, plan.visits, plan.listed),
        )
        design = trial.build_covariate_design(self._size, make_task_rng(settings.seed))
        priors = _resolve_stated_priors(design, trial.prior_rules)
        self._parameters, self._is_free = list_parameters(design), ~find_fixed_parameters(design, priors)
        self._design, self._priors = design, priors
        # A spline baseline's knots follow the event times, unless a reference design fixes them.
        has_spline = any(event.baseline == "spline" for event in design.model.event)
        self._reference_design = design if has_spline else None

    @property
    def fingerprint(self) -> dict[str, Any]:
        first_records = self._prepare_replicate(make_task_rng(self._settings.seed, 0))[0].design.records
        return self._trial.fingerprint | {
            "the kind of study": "calibration",
            "the sizes": [self.fit_count, *self._size, self._max_units],
            "the simulated data": compute_digest([records.frame for records in first_records.values()]),
        }

    def _prepare_replicate(self, rng: np.random.Generator) -> tuple[PreparedModel, FloatArray, list[str]]:
        """Return the prepared model, the true values, and the reason for each redraw.

        Whether to redraw depends only on the data, so the ranks remain uniform.
        """
        redraw_reasons: list[str] = []
        while True:
            true_values = _draw_true_values(self._design, self._priors, rng)
            try:
                values = dict(zip(self._parameters, true_values, strict=True))
                simulation = self._trial.simulate_data(
                    self._size,
                    values,
                    rng,
                    max_units=self._max_units,
                    reference_design=self._reference_design,
                )
                prepared_model = self._trial.prepare_analysis(simulation, rng, self._reference_design)
                if list_parameters(prepared_model.design) != self._parameters:
                    raise DataError("A level has no values, which changes the model's parameters.")
                _check_centres(prepared_model.design, self._design)
                return prepared_model, true_values, redraw_reasons
            except (LimitError, DataError) as error:
                redraw_reasons.append(_SIZE_LIMIT_REASON if isinstance(error, LimitError) else str(error))
                if len(redraw_reasons) == MAX_REDRAWS:
                    raise type(error)(
                        f"{MAX_REDRAWS} draws from the priors in a row gave no data to fit. {error}"
                    ) from None

    def prepare_run(self) -> None:
        prepared_model = self._prepare_replicate(make_task_rng(self._settings.seed, 0))[0]
        if (find_fixed_parameters(prepared_model.design, prepared_model.priors) == self._is_free).any():
            raise ModelError("analysis.priors must fix the same parameters as the model's priors.")
        compile_sampler(prepared_model)

    def __call__(self, task_index: int) -> TaskRecord:
        rng = make_task_rng(self._settings.seed, task_index)
        prepared_model, true_values, redraw_reasons = self._prepare_replicate(rng)
        posterior = fit_replicate(prepared_model, self._settings, rng)
        draws, true_values = (
            np.concatenate(posterior.samples.values)[:, self._is_free],
            true_values[self._is_free],
        )
        thinned = draws[np.linspace(0, len(draws) - 1, RANKED_DRAWS).round().astype(int)]
        record = {
            "ranks": (thinned < true_values).sum(axis=0),
            "truth": true_values,
            "spread": _compute_iqr(draws),
        }
        return (
            record | {"redrawn": len(redraw_reasons), "reasons": redraw_reasons} | get_diagnostics(posterior)
        )

    def summarize_results(self, records: list[TaskRecord]) -> StudyResult:
        free_parameters = [
            parameter for parameter, is_free in zip(self._parameters, self._is_free, strict=True) if is_free
        ]
        labels, successful_records = (
            list(map(format_parameter_label, free_parameters)),
            [record for record in records if ERROR_KEY not in record],
        )
        if not successful_records:
            raise ModelError(
                f"Every fit failed: {format_frequent_reasons([record[ERROR_KEY] for record in records])}"
            )
        ranks, true_values, posterior_iqr = (
            np.array([record[key] for record in successful_records]) for key in ("ranks", "truth", "spread")
        )
        bands = EcdfBands(len(ranks), RANKED_DRAWS + 1)
        p_values = np.minimum(
            len(labels) * np.array([bands.compute_p_value(column) for column in ranks.T]), 1
        )
        summary = build_label_frame(free_parameters).assign(
            mean_rank=ranks.mean(axis=0) / RANKED_DRAWS,
            contraction=np.median(posterior_iqr, axis=0) / _compute_iqr(true_values),
            p_value=p_values,
            uniform=p_values > SIGNIFICANCE_LEVEL,
        )
        replicates = tabulate_replicates({"replicate": np.arange(self.fit_count) + 1}, records, ["redrawn"])
        rank_table = pd.DataFrame(
            ranks, replicates.index[replicates["status"] != "failed"], [f"rank {name}" for name in labels]
        )
        ecdf_difference = (
            np.array([bands.count_ranks_below(column) for column in ranks.T]) / len(ranks) - bands.points
        )
        band = bands.compute_limits(SIGNIFICANCE_LEVEL / len(labels)) / len(ranks) - bands.points
        return StudyResult(
            f"Calibration, from {self.fit_count:,} replicates",
            summary,
            replicates.join(rank_table),
            self._settings.seed,
            _format_summary(labels, summary),
            _format_notes(
                [reason for record in successful_records for reason in record["reasons"]], abs(band).max()
            ),
            partial(plots.plot_calibration, summary.assign(parameter=labels), ecdf_difference, band),
            _format_conclusion(int((~summary["uniform"]).sum()), len(labels)),
            bool(summary["uniform"].all()),
        )


def _resolve_stated_priors(design: Design, rules: PriorRules) -> Priors:
    """Resolve the priors, and raise if any depends on the data.

    The only defaults that do not are those of correlations and of ar1 autocorrelations.
    """
    priors = resolve_priors(design, design.model.flatten_priors(), rules)
    default_keys = dict.fromkeys(note.key for note in priors.notes if note.default and note.key)
    constant_keys = [
        f"{name}.{group.process.parameter_kind}"
        for name, group in design.groups.items()
        if group.is_process and not group.process.has_data_dependent_prior
    ]
    if not any(
        response.residual and response.residual.structure.spacing == "time" for response in design.responses
    ):
        constant_keys.append("residual.autocorrelation")
    if data_dependent_keys := [
        key for key in default_keys if not key.endswith(".correlation") and key not in constant_keys
    ]:
        raise ModelError(
            f"{design.model.origin}: calibration needs the same priors in every replicate, but the defaults depend on "
            f"the data. Under [priors], state {', '.join(data_dependent_keys)}, tightly enough to simulate plausible data."
        )
    return priors


def _check_centres(design: Design, reference_design: Design) -> None:
    """Raise if the covariate means at which a cutpoint prior applies differ from those of `reference_design`."""
    for response, reference_response in zip(design.responses, reference_design.responses, strict=True):
        centre, reference_centre = response.predictors[0].centre, reference_response.predictors[0].centre
        if centre is not None and reference_centre is not None and not np.allclose(centre, reference_centre):
            raise ModelError(
                f"The prior on the cutpoints of {response.name} applies at its covariates' means, so those must be "
                "the same in every replicate. Give rows as a table, with no subjects, dropout or missing."
            )


def _draw_true_values(design: Design, priors: Priors, rng: np.random.Generator) -> FloatArray:
    true_values = np.array(flatten_values(design, draw_values(design, priors, rng)), float)
    for parameter, value in zip(list_parameters(design), true_values, strict=True):
        if not np.isfinite(value):
            raise ModelError(
                f"The prior of '{format_parameter_label(parameter)}' is too vague to draw from. "
                "Calibrate with a tighter one."
            )
    return true_values


def _compute_iqr(draws: FloatArray) -> FloatArray:
    return np.diff(np.quantile(draws, [0.25, 0.75], axis=0), axis=0)[0]


def _format_summary(labels: list[str], summary: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "parameter": labels,
            "mean rank": summary["mean_rank"].map("{:.3f}".format),
            "contraction": summary["contraction"].map("{:.2f}".format),
            "p": summary["p_value"].map(lambda p: f"{p:.3f}" if p >= 0.001 else "<0.001"),
            "ranks": np.where(summary["uniform"], "uniform", "NOT UNIFORM"),
        }
    )


def _format_notes(redraw_reasons: list[str], band_half_width: float) -> tuple[str, ...]:
    return (
        f"Ranks are among {RANKED_DRAWS} evenly spaced draws, scaled from 0 to 1. Each p is adjusted for all parameters.",
        (
            f"The bands extend {band_half_width:.2f} either side of the uniform ECDF. "
            "To detect smaller errors, use more replicates."
        ),
        "Contraction is the posterior's IQR over the prior's. Near 1, these data hardly test the parameter.",
        f"Parameters and data were redrawn together {len(redraw_reasons):,} times: {format_frequent_reasons(redraw_reasons)}"
        if redraw_reasons
        else "No parameters or data had to be redrawn.",
    )


def _format_conclusion(nonuniform_count: int, parameter_count: int) -> str:
    bands = f"the simultaneous {1 - SIGNIFICANCE_LEVEL:.0%} bands"
    if nonuniform_count:
        return (
            f"NOT CALIBRATED: the ranks of {nonuniform_count} of {parameter_count} parameters leave {bands}."
        )
    return f"Calibrated: the ranks of all {parameter_count} parameters stay within {bands}."
