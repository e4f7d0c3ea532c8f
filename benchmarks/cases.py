"""A model and its simulated data for every family, structure, term and kind of event."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import events, inputs
from benchmarks.inputs import VISIT_COUNT, ModelKeys, Tables, make_model, simulate_panel

CaseFactory = Callable[[int, int], tuple[ModelKeys, Tables]]  # takes the subject count and a seed
DataEditor = Callable[[np.random.Generator, pd.DataFrame], pd.DataFrame]

FIXED_FORMULA = "y ~ visit * arm + x"
IMPUTATION_COUNT = 20


def make_panel_factory(
    group_terms: str, family: str = "gaussian", effects: str = "", **keys: Any
) -> CaseFactory:
    model = make_model(f"{FIXED_FORMULA} + {group_terms}" if group_terms else FIXED_FORMULA, family, **keys)
    return lambda subject_count, seed: (
        model,
        {"data.csv": simulate_panel(subject_count, seed, family, effects)},
    )


def _make_family_factory(name: str) -> CaseFactory:
    return make_panel_factory(
        "(1 | id)", name, **({"trials": inputs.TRIAL_COUNT} if name in ("binomial", "beta_binomial") else {})
    )


def _make_bounded_factory(key: str) -> CaseFactory:
    def make_bounded_case(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
        model, tables = make_panel_factory("(1 | id)", **{key: 0})(subject_count, seed)
        data = tables["data.csv"]
        bounded_data = data[data.y > 0] if key == "truncate_below" else data.assign(y=data.y.clip(lower=0))
        return model, {"data.csv": bounded_data}

    return make_bounded_case


def _simulate_two_outcomes(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
    outcomes = [{"formula": f"{name} ~ visit * arm + x + (1 + visit | id)"} for name in ("y", "y2")]
    model = {"outcome": outcomes, "correlated_residuals": True}
    return model, {"data.csv": simulate_panel(subject_count, seed, effects="slope")}


def _make_dropout_factory(model: ModelKeys, edit_data: DataEditor = lambda rng, data: data) -> CaseFactory:
    """Return a factory of trials with a `baseline` covariate, and 10% dropout at each visit after the first."""

    def make_dropout_case(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
        rng, data = np.random.default_rng(seed), simulate_panel(subject_count, seed, effects="process")
        subject = data.index // VISIT_COUNT
        data["baseline"] = rng.normal(data.groupby(subject)["y"].mean())[subject].round(4)
        data = data[data["visit"] < rng.geometric(0.1, subject_count)[subject]]
        return model, {"data.csv": edit_data(rng, data)}

    return make_dropout_case


def _make_mmrm_factory(residual: str, terms: str = "factor(visit) * arm + baseline") -> CaseFactory:
    return _make_dropout_factory(make_model(f"y ~ {terms}", residual=residual))


def _mask_baselines(rng: np.random.Generator, data: pd.DataFrame) -> pd.DataFrame:
    subject = data.index // VISIT_COUNT
    return data.assign(baseline=data["baseline"].mask(rng.random(subject.max() + 1)[subject] < 0.15))


def _stack_imputations(rng: np.random.Generator, data: pd.DataFrame) -> pd.DataFrame:
    data, subject = _mask_baselines(rng, data), data.index // VISIT_COUNT
    imputed_values = rng.normal(1, 1, (IMPUTATION_COUNT, subject.max() + 1))[:, subject]
    return pd.concat(
        data.assign(**{".imp": number, "baseline": data["baseline"].where(pd.notna, values)})
        for number, values in enumerate(imputed_values, start=1)
    )


def _make_series_factory(term: str, family: str = "gaussian", *, is_residual: bool = False) -> CaseFactory:
    """Return a factory of two series at 20 times, whose process is `term`."""

    def make_series_case(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
        rng = np.random.default_rng(seed)
        transition, noise_sd = (
            np.array([[0.5, 0.2], [0, 0.4]]),
            0.7 * (family == "gaussian" and not is_residual),
        )
        names, data = inputs.simulate_series(rng, subject_count, 20, transition, noise_sd)
        if family != "gaussian":
            data[names] = inputs.OUTCOME_SAMPLERS[family](rng, 1 + 0.5 * data[names].to_numpy())
        outcomes = [
            {"formula": f"{name} ~ 1 + (1 | id)", "residual": term}
            if is_residual
            else {"formula": f"{name} ~ 1 + (1 | id) + {term}", "family": family}
            for name in names
        ]
        return {"outcome": outcomes}, {"data.csv": data}

    return make_series_case


def _make_cohort_factory(model: ModelKeys, edit_data: DataEditor = lambda rng, data: data) -> CaseFactory:
    return lambda subject_count, seed: (
        model,
        {"data.csv": edit_data(np.random.default_rng(seed), events.simulate_cohort(subject_count, seed))},
    )


def _add_transplants(rng: np.random.Generator, data: pd.DataFrame) -> pd.DataFrame:
    return data.assign(
        status=data["status"].mask((data["status"] == "dead") & (data["id"] % 3 == 0), "transplanted")
    )


def _simulate_recurrences(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
    rng, duration = np.random.default_rng(seed), 3.0
    counts = rng.poisson(duration * rng.lognormal(0, 0.6, subject_count))
    recurrences = pd.DataFrame({"id": np.arange(subject_count).repeat(counts), "relapsed": 1})
    recurrences["years"] = rng.uniform(0, duration, len(recurrences))
    data = pd.concat(
        [recurrences, pd.DataFrame({"id": range(subject_count), "relapsed": 0, "years": duration})]
    )
    event = {"name": "relapse", "time": "years", "indicator": "relapsed", "formula": "arm + (1 | id)"}
    return {"subject": "id", "event": [event | {"recurrent": True}]}, {
        "data.csv": data.assign(arm=np.where(data["id"] % 2, "drug", "control"))
    }


def add_priors(make_case: CaseFactory, priors: dict[str, str]) -> CaseFactory:
    def make_case_with_priors(subject_count: int, seed: int) -> tuple[ModelKeys, Tables]:
        model, tables = make_case(subject_count, seed)
        return model | {"priors": priors}, tables

    return make_case_with_priors


GAUSSIAN = make_panel_factory("(1 + visit | id)", effects="slope")
FAMILIES: dict[str, CaseFactory] = {
    **{name: _make_family_factory(name) for name in inputs.OUTCOME_SAMPLERS},
    "bernoulli, probit": make_panel_factory("(1 | id)", "bernoulli", link="probit"),
    "gaussian, censored": _make_bounded_factory("censor_below"),
    "gaussian, truncated": _make_bounded_factory("truncate_below"),
    "poisson, censored": make_panel_factory("(1 | id)", "poisson", censor_above=5),
    "negative_binomial, censored": make_panel_factory("(1 | id)", "negative_binomial", censor_above=5),
}
STRUCTURES: dict[str, CaseFactory] = {
    "no group, gaussian": make_panel_factory(""),
    "slopes, gaussian": GAUSSIAN,
    "slopes, poisson": make_panel_factory("(1 + visit | id)", "poisson", "slope"),
    "nested, poisson": make_panel_factory("(1 | site/id)", "poisson", "site"),
    "crossed, gaussian": make_panel_factory("(1 | id) + (1 | rater)", effects="rater"),
    "crossed, poisson": make_panel_factory("(1 | id) + (1 | rater)", "poisson", "rater"),
    "ar1, gaussian": make_panel_factory("ar1(visit | id)", effects="process"),
    "ar1, poisson": make_panel_factory("ar1(visit | id)", "poisson", "process"),
    "car1, poisson": make_panel_factory("car1(time | id)", "poisson", "process"),
    "two outcomes, correlated residuals": _simulate_two_outcomes,
}
MMRM = _make_mmrm_factory("us(visit | id)")
RESIDUAL_VAR1 = _make_series_factory("var1(time | id)", is_residual=True)
RESIDUALS: dict[str, CaseFactory] = {
    "residual us": MMRM,
    "residual us by arm, with clda()": _make_mmrm_factory(
        "us(visit | id, by=arm)", "clda(factor(visit), arm)"
    ),
    "residual ar1h": _make_mmrm_factory("ar1h(visit | id)"),
    "residual toep": _make_mmrm_factory("toep(visit | id)"),
    "residual car1": _make_mmrm_factory("car1(time | id)"),
    "residual var1": RESIDUAL_VAR1,
    "latent var1, gaussian": _make_series_factory("var1(time | id)"),
    "latent var1, poisson": _make_series_factory("var1(time | id)", "poisson"),
}
STACKED_IMPUTATIONS = _make_dropout_factory(
    make_model("y ~ visit * arm + baseline + (1 | id)"), _stack_imputations
)
TERMS: dict[str, CaseFactory] = {
    "smooths by arm": make_panel_factory("s(y2, by=arm) + (1 | id)"),
    "lag()": make_panel_factory("lag(x) + (1 | id)"),
    "dispersion with group effects": make_panel_factory("(1 | id)", dispersion="arm + (1 | id)"),
    "weights": _make_dropout_factory(
        make_model(f"{FIXED_FORMULA} + (1 | id)", weights="n"),
        lambda rng, data: data.assign(n=rng.integers(1, 4, len(data))),
    ),
    "mixture prior": add_priors(
        GAUSSIAN,
        {
            "coefficients.Intercept": "robustify(mixnorm(a=c(0.7, 1, 0.1), b=c(0.3, 0.9, 0.3)), "
            "weight=0.2, mean=1, sigma=2)"
        },
    ),
    "mi()": _make_dropout_factory(make_model("y ~ visit * arm + mi(baseline) + (1 | id)"), _mask_baselines),
    f"{IMPUTATION_COUNT} stacked imputations": STACKED_IMPUTATIONS,
}
_JOINT_MODEL = events.make_joint_model(f"value({events.MARKER})", "spline")
JOINT = _make_cohort_factory(_JOINT_MODEL)
EVENTS: dict[str, CaseFactory] = {
    "survival alone": _make_cohort_factory(
        {"subject": "id", "event": [events.DEATH | {"formula": "drug + age60"}]}
    ),
    "joint, one event": JOINT,
    "joint, competing events": _make_cohort_factory(
        _JOINT_MODEL
        | {"event": [_JOINT_MODEL["event"][0] | keys for keys in (events.DEATH, events.TRANSPLANT)]},
        _add_transplants,
    ),
    "joint, informative dropout": _make_dropout_factory(
        make_model("y ~ visit * arm + (1 | id)")
        | {"time": "visit", "event": [{"name": "dropout", "dropout": True, "formula": "arm + value(y)"}]}
    ),
    "recurrent event with a frailty": _simulate_recurrences,
}
COWLES = add_priors(
    GAUSSIAN,
    {
        "coefficients": "normal(mean=0, precision=1e-6)",
        "residual.precision": "gamma(shape=0.001, rate=0.001)",
        "id.precision": "dwish(R=[[1, 0], [0, 0.1]], df=4)",
    },
)
