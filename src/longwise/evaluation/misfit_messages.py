"""Formats the misfit message of an outcome: the failed checks and the suggested remedies."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from longwise.evaluation.misfit_statistics import StatisticName
from longwise.families.alternatives import get_alternative_family, infer_scale_maximum, select_bounded_family
from longwise.families.base import drop_missing
from longwise.model.structure import Response


@dataclass(frozen=True)
class FailedCheck:
    """`observed` and `replicated` are the statistic's medians over the posterior draws."""

    statistic: StatisticName
    observed: float
    replicated: float
    is_first_visit_only: bool = False

    @property
    def is_excess(self) -> bool:
        return self.observed > self.replicated


_TEMPLATES: dict[StatisticName, str] = {
    "zeros": "{:.0%} zeros observed against {:.0%} replicated",
    "negatives": "{:.0%} negative values observed against {:.0%} replicated",
    "censored": "{:.0%} of the values censored against {:.0%} replicated",
    "upper tail": "a 99th percentile of the residuals at {:.1f} times their upper quartile, against {:.1f} replicated",
    "lower tail": "a 1st percentile of the residuals at {:.1f} times their lower quartile, against {:.1f} replicated",
    "cell spreads": (
        "a residual sd that differs between visits or arms (they explain {:.0%} of the absolute residuals' "
        "variance, against {:.0%} replicated)"
    ),
    "sd": "an sd of {:.3g} observed against {:.3g} replicated",
    "skewness": "skewed residuals (quantile skewness {:z.2f} observed against {:z.2f} replicated)",
    "tails": "residuals whose central 98% span {:.1f} interquartile ranges, against {:.1f} replicated",
    "cell means": "{:.0%} of the residual variance between visits and arms, against {:.0%} replicated",
    "autocorrelation": "a correlation of {:z.2f} between a subject's residuals, against {:z.2f} replicated",
}
_MAX_ORDINAL_LEVELS = 11
_OBSERVATION_EFFECT_ADVICE = "Try a random intercept with one level for each observation."
_LATENT_EFFECTS_ADVICE = "Look for a missing covariate or group term, and at the priors of the sds."


def format_misfit(response: Response, failures: Sequence[FailedCheck], *, requires_poisson: bool) -> str:
    """`requires_poisson` is true where a total or an enrolment rule permits no other family."""
    by_name = {failure.statistic: failure for failure in failures}
    if len(by_name) > 1 and "autocorrelation" in by_name and not by_name["autocorrelation"].is_excess:
        # Subjects' effects absorb part of any other misfit, which leaves negatively correlated residuals.
        del by_name["autocorrelation"]
    advice = []
    if by_name.keys() - {"cell means", "autocorrelation"}:
        if response.family.support == "continuous":
            advice.append(_suggest_continuous_family(response, by_name))
        else:
            advice.append(
                _OBSERVATION_EFFECT_ADVICE if requires_poisson else _suggest_count_family(response, by_name)
            )
    if response.residual and by_name.keys() & {"autocorrelation", "cell spreads"}:
        advice = advice[: len(by_name.keys() - {"cell means", "autocorrelation", "cell spreads"})]
        advice.append("Try a more general structure in the key residual, such as us, or add by= to it.")
    elif "autocorrelation" in by_name:
        effect = "slope" if response.predictors[0].loadings else "intercept"
        terms = f"a random {effect} for the subject, or " * by_name["autocorrelation"].is_excess
        advice.append(f"Try {terms}an ar1() or car1() term.")
    if "cell means" in by_name:
        # A wrong mean also distorts the residuals' distribution and correlation, so its remedy comes first.
        advice.insert(
            0, "Try a more flexible mean: time in factor() or ns(), and its interaction with the arm."
        )
    evidence = "; ".join(map(_format_failure, by_name.values()))
    return (
        f"The {response.family.name} model does not reproduce {response.name}: {evidence}. {' '.join(advice)}"
    )


def _format_failure(failure: FailedCheck) -> str:
    if failure.statistic == "dispersion":
        direction, ratio = "over" if failure.is_excess else "under", failure.observed / failure.replicated
        return (
            f"{direction}dispersion (a residual variance {ratio:,.{1 + (ratio < 1)}f} times the replicates')"
        )
    text = _TEMPLATES[failure.statistic].format(failure.observed, failure.replicated)
    return text + " at subjects' first visits" * failure.is_first_visit_only


def _format_families(*names: str) -> str:
    return "Try family = " + " or ".join(f'"{name}"' for name in names) + "."


def _suggest_count_family(response: Response, failures: dict[StatisticName, FailedCheck]) -> str:
    family, zeros_failure = response.family, failures.get("zeros")
    dispersion_failure = failures.get("dispersion") or failures.get("sd") or failures.get("censored")
    overdispersed, has_trials = get_alternative_family(family, "overdispersion"), "trials" in response.data
    if not has_trials and drop_missing(response.y).max() <= 1:
        return _format_families("bernoulli")
    if not has_trials and (bounded_advice := _suggest_bounded_family(response)):
        return bounded_advice
    if zeros_failure and zeros_failure.observed == 0:
        return "If a zero could not have been recorded, add truncate_below = 1."
    if dispersion_failure and dispersion_failure.is_excess and overdispersed:
        inflated = get_alternative_family(overdispersed, "excess zeros")
        if zeros_failure and zeros_failure.is_excess and inflated:
            return f'Try family = "{overdispersed.name}" and, if excess zeros remain, "{inflated.name}".'
        return _format_families(overdispersed.name)
    if "dispersion" in failures and not failures["dispersion"].is_excess and _has_few_levels(response):
        return _format_families("ordinal")
    if zeros_failure and (
        alternative := get_alternative_family(
            family, "excess zeros" if zeros_failure.is_excess else "zero deficit"
        )
    ):
        return _format_families(alternative.name)
    if zeros_failure and family.has_zero_part:
        return "Try covariates or a group term in the key zero."
    if dispersion_failure and not dispersion_failure.is_excess:
        is_bounded = "dispersion" in failures and not has_trials
        return (
            'If the count has a maximum, try family = "binomial".' if is_bounded else _LATENT_EFFECTS_ADVICE
        )
    return _OBSERVATION_EFFECT_ADVICE


def _suggest_bounded_family(response: Response) -> str:
    """Return the advice for an untransformed outcome that fills a slider's range; otherwise an empty string."""
    y = drop_missing(response.y)
    if _has_few_levels(response) or np.nan_to_num(response.log_jacobian).any():
        return ""
    maximum = infer_scale_maximum(y)
    if maximum is None or (response.family.support == "count" and np.count_nonzero(y == maximum) < 2):
        return ""
    name = select_bounded_family(y, maximum)
    return f'If the scale ends at {maximum}, try family = "{name}" with bounds = [0, {maximum}].'


def _has_few_levels(response: Response) -> bool:
    return len(np.unique(drop_missing(response.y))) <= _MAX_ORDINAL_LEVELS


def _suggest_continuous_family(response: Response, failures: dict[StatisticName, FailedCheck]) -> str:
    family, y = response.family, drop_missing(response.y)
    skewness, upper_tail = failures.get("skewness"), failures.get("upper tail")
    tails = failures.get("tails") or upper_tail or failures.get("lower tail")
    is_transformed = bool(np.nan_to_num(response.log_jacobian).any())
    if not failures.keys() - {"sd", "dispersion", "cell means", "autocorrelation"}:
        if "known_sd" in response.data and not response.has_residual_process:
            return "Remove known_sd, or add a random intercept with one level for each observation."
        return _LATENT_EFFECTS_ADVICE
    if failures.keys() - {"tails", "cell means", "autocorrelation"} == {"cell spreads"}:
        if len(family.predictors) > len(family.unwrapped.predictors):
            return "Try the time and the arm in the key dispersion."
        return (
            "Try dispersion with the time and the arm as its terms, a random slope for the time, or a transformation "
            "of the outcome such as log()."
        )
    if family.point_masses or family.link not in ("identity", "log"):
        return f"Try covariates or a group term in the key {'zero or ' * family.has_zero_part}dispersion."
    if family.link == "log":
        if skewness and (
            alternative := get_alternative_family(family, "right skew" if skewness.is_excess else "left skew")
        ):
            return _format_families(alternative.name)
        return 'Try family = "student_t" for the logarithm of the outcome.'
    if bounded_advice := _suggest_bounded_family(response):
        return bounded_advice
    is_right_skewed = any(failure.is_excess for failure in (skewness, upper_tail) if failure)
    if not is_transformed and (is_right_skewed or failures.keys() & {"zeros", "negatives", "censored"}):
        if np.isin(y, (0, 1)).all():
            return _format_families("bernoulli")
        if y.min() >= 0 and not (y % 1).any():
            return _format_families("negative_binomial", *["ordinal"] * _has_few_levels(response))
        if y.min() > 0:
            return _format_families("log_normal", "gamma")
        if y.min() == 0 and "zeros" in failures and is_right_skewed:
            return (
                _format_families("hurdle_gamma", "hurdle_log_normal")
                + " If 0 is a floor of the scale, add censor_below."
            )
    if "zeros" in failures:
        return (
            "If 0 is a floor of the scale, add censor_below. If the outcome is a count, use a count family."
        )
    if not is_transformed and _has_few_levels(response):
        return _format_families("ordinal")
    if (
        tails
        and tails.is_excess
        and not skewness
        and (alternative := get_alternative_family(family, "heavy tails"))
    ):
        return _format_families(alternative.name)
    return f"Try {'another' if is_transformed else 'a'} transformation of the outcome."
