"""Computes the columns of summary.csv from draws, and formats the convergence message."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from longwise.arrays import FloatArray
from longwise.inference.diagnostics import Diagnostics, compute_diagnostics
from longwise.inference.samples import MAX_R_HAT, MIN_ESS, Samples, check_convergence
from longwise.model.structure import Parameter
from longwise.spec.quantities import DEFAULT_INTERVAL_LEVEL

LABEL_COLUMNS = list(Parameter._fields)


def get_interval_probabilities(level: float) -> list[float]:
    """Return the cumulative probabilities of an equal-tailed interval's lower end, the median and its upper end."""
    return [round((1 - level) / 2, 15), 0.5, round((1 + level) / 2, 15)]


def summarize_draws(
    draws: FloatArray, level: float = DEFAULT_INTERVAL_LEVEL, *, imputation_count: int = 1
) -> pd.DataFrame:
    """Summarise `draws` of shape (chains, draws, quantities): one row each, with an interval of probability `level`."""
    return pd.DataFrame(
        compute_estimates(draws, level) | compute_diagnostics(draws, imputation_count)._asdict()
    )


def compute_estimates(draws: FloatArray, level: float = DEFAULT_INTERVAL_LEVEL) -> dict[str, FloatArray]:
    """Return the columns of `summarize_draws` that precede the diagnostics."""
    pooled_draws = draws.reshape(-1, draws.shape[2])
    with np.errstate(all="ignore"):
        lower, median, upper = np.quantile(pooled_draws, get_interval_probabilities(level), axis=0)
        moments = {"mean": pooled_draws.mean(axis=0), "sd": pooled_draws.std(axis=0, ddof=1)}
    return moments | {"lower": lower, "median": median, "upper": upper}


def build_label_frame(parameters: Iterable[Parameter]) -> pd.DataFrame:
    return pd.DataFrame(list(parameters), columns=LABEL_COLUMNS)


def find_converged_rows(summary: pd.DataFrame) -> np.ndarray:
    return check_convergence(Diagnostics(*(summary[name].to_numpy() for name in Diagnostics._fields)))


def format_effect_name(outcome: str, term: str) -> str:
    return ": ".join(filter(None, (outcome, term)))


def format_short_name(parameter: Parameter) -> str:
    """Return a name that is unique among the parameters of the same kind."""
    effect_names = filter(None, (format_effect_name(*parameter[2:4]), format_effect_name(*parameter[4:6])))
    return " | ".join(filter(None, (parameter.group, ", ".join(effect_names))))


def format_convergence_message(summary: pd.DataFrame, samples: Samples) -> str:
    chain_count, draw_count = samples.settings.chains, samples.values.shape[1]
    min_ess = np.minimum(summary["ess_bulk"], summary["ess_tail"])
    run_description = f"{chain_count} chain{'s' * (chain_count > 1)} of {draw_count:,} draws"
    if samples.imputation_count > 1:
        run_description += f" within each of {samples.imputation_count} imputations"
    unconverged_rows = summary.loc[~find_converged_rows(summary)]
    if unconverged_rows.empty and not samples.divergence_count:
        return (
            f"Converged: {run_description}, largest R-hat {summary['r_hat'].max():.3f}, "
            f"at least {min_ess.min():,.0f} effective draws of every parameter, and no divergence."
        )
    failures, remedies = [], []
    if len(unconverged_rows):
        worst_row = unconverged_rows.loc[unconverged_rows["r_hat"].fillna(np.inf).idxmax()]
        worst_name = format_short_name(Parameter(*worst_row[LABEL_COLUMNS]))
        failures.append(
            f"{len(unconverged_rows)} of {len(summary)} parameters have R-hat above {MAX_R_HAT} or fewer than "
            f"{MIN_ESS} effective draws (such as {worst_row['kind']} {worst_name}: "
            f"R-hat {worst_row['r_hat']:.3f}, {min_ess[worst_row.name]:,.0f} effective draws)"
        )
        remedies.append(
            "leaving out --draws, so that it runs until converged"
            if samples.settings.draws
            else "a higher --max-draws"
        )
    if samples.divergence_count:
        failures.append(
            f"{samples.divergence_count:,} draws diverged, even after {samples.retry_count} retries with smaller steps"
        )
    if samples.divergence_count or not samples.settings.draws:
        remedies.append(
            "more informative priors on the sds, or a model without its weakly identified effects"
        )
    return (
        f"NOT CONVERGED after {run_description}: {'; '.join(failures)}. "
        f"Do not report these estimates. Try {', or '.join(remedies)}."
    )
