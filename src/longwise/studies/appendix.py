"""Web Appendix A of Zhu & Weiss (2013): the precision lost when only each subject's total count is observed."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.design import load_tables
from longwise.inference.settings import Settings
from longwise.model.parameters import ParameterValues
from longwise.posterior.result import PreparedModel, prepare_model
from longwise.spec import Model, load_model_spec
from longwise.storage.checkpoints import TaskRecord
from longwise.studies import plots
from longwise.studies.replicate import (
    ESTIMATE_COLUMNS,
    compile_sampler,
    fit_replicate,
    get_diagnostics,
    summarize_estimand,
)
from longwise.studies.study import (
    StudyResult,
    compute_means_with_mcse,
    count_statuses,
    format_with_mcse,
    tabulate_replicates,
)
from longwise.tasks.runner import make_task_rng

MU, SUBJECT_VARIANCE, PARTNER_VARIANCE, PARTNER_RATE, MAX_LISTED = 1.0, 1.5, 2.0, 10.0, 5
TRUE_MEAN = math.exp(MU + (SUBJECT_VARIANCE + PARTNER_VARIANCE) / 2)
MEAN_PARTNERS = PARTNER_RATE / -math.expm1(-PARTNER_RATE)
ANALYSES = (1, 2, 3)
_PRIOR_SHAPE = 2.01
_TABLE_COLUMNS = ("PMed", "PM", "LCI", "UCI", "CP", "GCI", "MSE", "MSE_median")
# With fewer subjects, the draws reach the tail that makes the estimand's posterior mean infinite.
_MIN_SUBJECTS_FOR_STABLE_MEAN = 100


def build_model(analysis: int) -> Model:
    def format_variance_prior(mean: float) -> str:
        return f"inverse_gamma(shape={_PRIOR_SHAPE}, scale={(_PRIOR_SHAPE - 1) * mean:g})"

    priors = {
        "coefficients": f"normal(mean={MU}, variance=100)",
        "subject.variance": format_variance_prior(SUBJECT_VARIANCE),
    }
    if analysis == 3:
        return load_model_spec("total ~ 1 + (1 | subject)", family="poisson", priors=priors)
    return load_model_spec(
        "acts ~ 1 + (1 | subject) + (1 | partner)",
        family="poisson",
        per="partner",
        total="total",
        units={"partner": {"within": "subject", "counts": "partners"}},
        priors=priors | {"partner.variance": format_variance_prior(PARTNER_VARIANCE)},
    )


def simulate_dataset(subject_count: int, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table of subjects and a table of all their partners, drawn by the paper's equation 1."""
    partner_counts = np.zeros(subject_count, int)
    while (is_zero := partner_counts == 0).any():
        partner_counts[is_zero] = rng.poisson(PARTNER_RATE, is_zero.sum())
    units = pd.DataFrame({"subject": np.repeat(np.arange(subject_count), partner_counts)})
    beta = rng.normal(0, math.sqrt(SUBJECT_VARIANCE), subject_count)[units["subject"]]
    delta = rng.normal(0, math.sqrt(PARTNER_VARIANCE), len(units))
    units = units.assign(
        partner=units.groupby("subject").cumcount() + 1, acts=rng.poisson(np.exp(MU + beta + delta))
    )
    return units.groupby("subject", as_index=False)["acts"].agg(partners="size", total="sum"), units


def compute_mean_acts(analysis: int, values: ParameterValues) -> FloatArray:
    """Return E(Y_ik). Analysis 3 models the total, whose mean is E(K) * E(Y_ik)."""
    variance = sum(sd[..., 0] ** 2 for sd in values.sd.values())
    with np.errstate(over="ignore"):
        return np.exp(values.coefficients[..., 0] + variance / 2) / (MEAN_PARTNERS if analysis == 3 else 1)


@dataclass(frozen=True)
class AppendixStudy:
    subject_count: int
    replicate_count: int
    settings: Settings

    @property
    def fit_count(self) -> int:
        return self.replicate_count * len(ANALYSES)

    @property
    def fingerprint(self) -> dict[str, Any]:
        return {
            "the kind of study": "Appendix A",
            "the subjects": self.subject_count,
            "the replicates": self.replicate_count,
        }

    def prepare_replicate(self, replicate_index: int, analysis: int) -> PreparedModel:
        """Prepare one analysis. The three analyses of a replicate use the same data set."""
        data, units = simulate_dataset(
            self.subject_count, make_task_rng(self.settings.seed, replicate_index, 0)
        )
        observed_units = {
            1: {"partner": units},
            2: {"partner": units[units["partner"] <= MAX_LISTED]},
            3: {},
        }[analysis]
        model = build_model(analysis)
        return prepare_model(model, load_tables(model, data, observed_units))

    def prepare_run(self) -> None:
        for analysis in ANALYSES:
            compile_sampler(self.prepare_replicate(0, analysis))

    def __call__(self, task_index: int) -> TaskRecord:
        replicate_index, analysis = task_index // len(ANALYSES), ANALYSES[task_index % len(ANALYSES)]
        rng = make_task_rng(self.settings.seed, replicate_index, analysis)
        posterior = fit_replicate(self.prepare_replicate(replicate_index, analysis), self.settings, rng)
        return summarize_estimand(
            compute_mean_acts(analysis, posterior.get_parameter_values())
        ) | get_diagnostics(posterior)

    def summarize_results(self, records: list[TaskRecord]) -> StudyResult:
        key_columns = {
            "replicate": np.arange(self.fit_count) // len(ANALYSES) + 1,
            "analysis": ANALYSES * self.replicate_count,
        }
        replicates = tabulate_replicates(key_columns, records, ESTIMATE_COLUMNS)
        summary = pd.DataFrame(
            {"analysis": analysis} | _summarize_analysis(analysis_rows) | count_statuses(analysis_rows)
            for analysis, analysis_rows in replicates.groupby("analysis")
        )
        notes = [
            f"The true E(Y) is {TRUE_MEAN:.2f}. Analysis 1 uses every partner, 2 the first {MAX_LISTED} and the total, and "
            "3 the total alone.",
            "Averages of the posterior median (PMed), mean (PM) and 95% limits (LCI, UCI); the intervals' coverage in "
            "% (CP) and length (GCI); the squared error of the mean (MSE) and of the median. Monte Carlo standard "
            "errors are in brackets.",
        ]
        formatted_summary = pd.DataFrame(
            {"analysis": ANALYSES} | {name: format_with_mcse(summary, name) for name in _TABLE_COLUMNS}
        )
        if self.subject_count < _MIN_SUBJECTS_FOR_STABLE_MEAN:
            formatted_summary = formatted_summary.rename(columns={"PM": "PM*", "MSE": "MSE*"})
            notes.append(
                "* PM and MSE are unstable, as are their errors: the estimand's posterior mean is infinite."
            )
        return StudyResult(
            f"Table 1, from {self.replicate_count:,} data sets of {self.subject_count:,} subjects",
            summary.assign(mean_is_unstable=self.subject_count < _MIN_SUBJECTS_FOR_STABLE_MEAN),
            replicates,
            self.settings.seed,
            formatted_summary,
            tuple(notes),
            partial(plots.plot_appendix, replicates, TRUE_MEAN),
        )


def _summarize_analysis(replicates: pd.DataFrame) -> dict[str, float]:
    successful_fits = replicates[replicates["status"] != "failed"]
    return compute_means_with_mcse(
        PMed=successful_fits["median"],
        PM=successful_fits["mean"],
        LCI=successful_fits["lower"],
        UCI=successful_fits["upper"],
        CP=100 * ((successful_fits["lower"] <= TRUE_MEAN) & (successful_fits["upper"] >= TRUE_MEAN)),
        GCI=successful_fits["upper"] - successful_fits["lower"],
        MSE=(successful_fits["mean"] - TRUE_MEAN) ** 2,
        MSE_median=(successful_fits["median"] - TRUE_MEAN) ** 2,
    )
