"""Small models with informative priors, and plans for their data, for simulation-based calibration."""

import numpy as np
import pandas as pd

from longwise.model.covariance import STRUCTURES as RESIDUAL_STRUCTURES

COEFFICIENT_PRIOR = "normal(mean=0, sd=0.5)"
SD_PRIOR = "log_normal(meanlog=-0.7, sdlog=0.4)"


def make_outcome(formula, family="gaussian", **keys):
    return {"formula": formula, "family": family, **keys}


def make_acts_outcome(name):
    formula = f"{name} ~ 1 + shared(main) + ar1(visit | subject) + (1 | partner)"
    return make_outcome(formula, "poisson", per="partner", by="status", total=f"{name}_total")


TRIAL = {
    "units": {
        "partner": {
            "within": ["subject", "visit"],
            "type": "status",
            "counts": {"pos": "partners_pos", "neg": "partners_neg"},
            "unlisted": {"main": 0},
        }
    },
    "outcome": [
        make_outcome("partners_pos ~ arm + ar1(visit | subject)", "poisson"),
        make_outcome("partners_neg ~ arm + ar1(visit | subject)", "poisson"),
        make_acts_outcome("protected"),
        make_acts_outcome("unprotected"),
    ],
    "enrolled": [
        {"at_least_one": ["partners_pos", "partners_neg"], "where": "visit == 0"},
        {"at_least_one": ["unprotected"], "where": "visit == 0 and (status == 'neg' or main == 0)"},
    ],
    "priors": {
        "coefficients": COEFFICIENT_PRIOR,
        "ar1.innovation": "inverse_wishart(df=16, mean=0.25)",
        "ar1.autocorrelation": "uniform(lower=-0.8, upper=0.8)",
        "partner.covariance": "inverse_wishart(df=10, mean=0.3)",
    },
}
TRIAL_PLAN = {
    "subjects": 16,
    "visits": 2,
    "listed": 2,
    "rows": {"arms": {"arm": {"control": 1, "treated": 1}}},
    "units": {"partner": {"shares": {"main": 0}, "first": {"main": 0.5}}},
}

COWLES = {
    "outcome": make_outcome("y ~ time * arm + (1 + time | subject)"),
    "priors": {
        "coefficients": COEFFICIENT_PRIOR,
        "residual.precision": "gamma(shape=5, rate=2)",
        "subject.precision": "dwish(R=[[3, 0], [0, 0.3]], df=6)",
    },
}
COWLES_PLAN = {
    "subjects": 12,
    "rows": {
        "time": "time",
        "times": [0, 1, 2, 3],
        "arms": {"arm": {"control": 1, "treated": 1}},
        "dropout": 0.1,
    },
}

DEFAULT_PLAN = {"subjects": 10, "rows": {"time": "time", "times": [0, 1, 2], "normal": {"x": {"sd": 1}}}}


def make_case(outcomes, priors, plan=DEFAULT_PLAN, **keys):
    """Return (model, plan). A key of `priors` whose value is None gets `SD_PRIOR`."""
    stated_priors = {key: prior or SD_PRIOR for key, prior in priors.items()}
    return {"outcome": outcomes, "priors": {"coefficients": COEFFICIENT_PRIOR} | stated_priors, **keys}, plan


def make_outcome_pair(right_side):
    return [make_outcome(f"y ~ {right_side}"), make_outcome(f"count ~ {right_side}", "poisson")]


def make_sd_keys(*groups):
    return dict.fromkeys(f"{group}.sd" for group in groups)


def make_fixed_plan(**columns):
    return {"rows": pd.DataFrame(columns)}


ROW_INDEX = np.arange(48)
STRUCTURES = {
    "car1": make_case(
        make_outcome_pair("1 + car1(time | subject)"),
        make_sd_keys("car1", "residual") | {"car1.autocorrelation": "uniform(lower=0.1, upper=0.8)"},
        make_fixed_plan(subject=ROW_INDEX // 4, time=ROW_INDEX % 4 + 0.09 * (ROW_INDEX * 7 % 11)),
    ),
    "subject effects with a latent process": make_case(
        make_outcome_pair("x + (1 | subject) + ar1(time | subject)"),
        make_sd_keys("subject", "ar1", "residual")
        | {"ar1.autocorrelation": "uniform(lower=-0.8, upper=0.8)"},
    ),
    "mixture priors": make_case(
        make_outcome_pair("x + (1 | subject)"),
        make_sd_keys("subject", "residual")
        | {
            "coefficients.y": "mixnorm(inf=c(0.5, -0.3, 0.02), other=c(0.2, 0.5, 0.1), rob=c(0.3, 0, 1))",
            "coefficients.count.Intercept": "mixgamma(inf=c(0.7, 200, 100), rob=c(0.3, 3, 1))",
        },
    ),
    "latent cross-lags": make_case(
        make_outcome_pair("1 + (1 | subject) + var1(time | subject)"),
        make_sd_keys("subject", "var1", "residual") | {"var1.transition": "normal(mean=0, sd=0.3)"},
    ),
    "residual cross-lags": make_case(
        [make_outcome(f"{name} ~ 1 + (1 | subject)", residual="var1(time | subject)") for name in ("y", "z")],
        make_sd_keys("subject", "residual") | {"residual.transition": "normal(mean=0, sd=0.4)"},
        make_fixed_plan(subject=ROW_INDEX // 6, time=ROW_INDEX % 6 + ROW_INDEX % 6 // 4),
    ),
    "residual cross-lags by arm": make_case(
        [
            make_outcome(f"{name} ~ arm + (1 | subject)", residual="var1(time | subject, by=arm)")
            for name in ("y", "z")
        ],
        make_sd_keys("subject", "residual") | {"residual.transition": "normal(mean=0, sd=0.4)"},
        make_fixed_plan(
            subject=ROW_INDEX // 6, arm=ROW_INDEX // 6 % 2, time=ROW_INDEX % 6 + ROW_INDEX % 6 // 4
        ),
    ),
    "latent cross-lags of counts by arm": make_case(
        [
            make_outcome(f"{name} ~ offset(log(days)) + var1(time | subject, by=arm)", "poisson")
            for name in ("drinks", "cigarettes")
        ],
        make_sd_keys("var1") | {"var1.transition": "normal(mean=0, sd=0.3)"},
        make_fixed_plan(
            subject=ROW_INDEX // 6, arm=ROW_INDEX // 6 % 2, time=ROW_INDEX % 6 + ROW_INDEX % 6 // 4, days=7
        ),
    ),
    "two processes": make_case(
        make_outcome("count ~ 1 + ar1(time | subject) + car1(time | subject)", "poisson"),
        make_sd_keys("ar1", "car1") | {"car1.autocorrelation": "uniform(lower=0.6, upper=0.95)"},
    ),
    "subject-level mi": make_case(
        [
            make_outcome("y ~ mi(base) * time", residual="ar1(time | subject)"),
            make_outcome("base ~ 1", subject_level=True),
        ],
        make_sd_keys("residual") | {"residual.autocorrelation": "uniform(lower=-0.8, upper=0.8)"},
        make_fixed_plan(subject=ROW_INDEX // 3, time=ROW_INDEX % 3) | {"missing": 0.3},
    ),
    "visit-level mi": make_case(
        [
            make_outcome("count ~ mi(dose) + (1 | subject)", "poisson"),
            make_outcome("dose ~ 1 + (1 | subject)", subject_level=False),
        ],
        make_sd_keys("subject", "residual"),
        make_fixed_plan(subject=ROW_INDEX // 4) | {"missing": 0.3},
    ),
    "deep nesting": make_case(
        make_outcome("count ~ 1 + (1 | site/subject/visit)", "poisson"),
        make_sd_keys("site", "site:subject", "site:subject:visit"),
        make_fixed_plan(site=ROW_INDEX // 8, subject=ROW_INDEX // 4, visit=ROW_INDEX // 2),
    ),
    "crossed groups": make_case(
        make_outcome_pair("1 + (1 | subject) + (1 | rater)"),
        make_sd_keys("subject", "rater", "residual"),
        make_fixed_plan(subject=ROW_INDEX // 4, rater=ROW_INDEX % 7),
    ),
    "correlated residuals": make_case(
        [make_outcome(f"{name} ~ x + (1 | subject)") for name in ("y", "z")],
        make_sd_keys("subject", "residual"),
        DEFAULT_PLAN | {"missing": 0.2},
        correlated_residuals=True,
    ),
    "independent effects": make_case(
        make_outcome_pair("1 + (1 + time | subject)"),
        make_sd_keys("subject", "residual"),
        independent=["subject"],
    ),
    "smooths": make_case(
        [
            make_outcome("y ~ s(time, k=6) + (1 | subject)"),
            make_outcome("count ~ s(time, k=4, period=2) + (1 | subject)", "poisson"),
        ],
        make_sd_keys("subject", "residual") | {"smooth_sd": None},
        make_fixed_plan(subject=ROW_INDEX // 6, time=ROW_INDEX % 6 / 3 + ROW_INDEX // 6 / 24),
    ),
    "splines": make_case(
        [
            make_outcome("y ~ bs(time, df=4) + (1 | subject)"),
            make_outcome("count ~ ns(time, df=3) + (1 | subject)", "poisson"),
        ],
        make_sd_keys("subject", "residual"),
        make_fixed_plan(subject=ROW_INDEX // 6, time=ROW_INDEX % 6),
    ),
    "missing values": make_case(
        make_outcome("acts ~ 1 + (1 | subject) + (1 | partner)", "poisson", per="partner", total="total"),
        make_sd_keys("subject", "partner"),
        {
            "subjects": 12,
            "listed": 2,
            "missing": 0.3,
            "rows": {"time": "visit", "times": [0, 1], "visit_shares": {"partners": {1: 1, 2: 1, 4: 1}}},
        },
        units={"partner": {"within": ["subject", "visit"], "counts": "partners"}},
        enrolled={"at_least_one": "acts", "where": "visit == 0"},
    ),
}


_VISIT_PLAN = {
    "subjects": 16,
    "rows": {
        "time": "time",
        "times": [0, 1, 2, 4],
        "arms": {"arm": {"control": 1, "treated": 1}},
        "dropout": 0.1,
    },
    "missing": 0.1,
}
for _name in RESIDUAL_STRUCTURES:
    STRUCTURES[f"residual {_name}"] = make_case(
        make_outcome("y ~ time * arm", residual=f"{_name}(time | subject)"),
        make_sd_keys("residual")
        | ({"residual.autocorrelation": "beta(a=2, b=2)"} if _name == "car1" else {}),
        _VISIT_PLAN,
    )
STRUCTURES["residual us by arm, with sites"] = make_case(
    make_outcome("y ~ time + (1 | site)", residual="us(time | subject, by=arm)"),
    make_sd_keys("site", "residual"),
    make_fixed_plan(site=ROW_INDEX // 12, subject=ROW_INDEX // 3, arm=ROW_INDEX // 3 % 2, time=ROW_INDEX % 3),
)


def make_family_case(priors, *outcomes):
    """Each outcome is a family name or a mapping of keys. All use the same rows, with independent subject effects."""
    outcome_specs = [{"family": outcome} if isinstance(outcome, str) else outcome for outcome in outcomes]
    formulas = [
        {"formula": f"y{number} ~ x + (1 | subject)"} | spec for number, spec in enumerate(outcome_specs, 1)
    ]
    rows = make_fixed_plan(
        subject=ROW_INDEX // 4, x=ROW_INDEX % 3 - 1, tried=1 + ROW_INDEX % 6, error=0.3 + ROW_INDEX % 5 / 5
    )
    return make_case(formulas, make_sd_keys("subject") | priors, rows, independent=["subject"])


SHAPE_PRIOR = {"shape": "log_normal(meanlog=1, sdlog=0.5)"}
DF_PRIOR = {"df": "log_normal(meanlog=1.7, sdlog=0.4)"}
FAMILIES = {
    "negative binomial, bernoulli, binomial": make_family_case(
        SHAPE_PRIOR, "negative_binomial", "bernoulli", {"family": "binomial", "trials": "tried"}
    ),
    "zero-inflated": make_family_case(
        SHAPE_PRIOR, {"family": "zero_inflated_poisson", "zero": "x"}, "zero_inflated_negative_binomial"
    ),
    "hurdle": make_family_case(
        SHAPE_PRIOR, {"family": "hurdle_poisson", "zero": "1 + (1 | subject)"}, "hurdle_negative_binomial"
    ),
    "ordinal": make_family_case(
        {"centred_cutpoints": "normal(sd=1.5)"}, {"family": "ordinal", "levels": [1, 2, 3, 4]}
    ),
    "beta, ordered beta, beta-binomial": make_family_case(
        SHAPE_PRIOR | {"shape": "log_normal(meanlog=3, sdlog=0.4)", "cutpoints": "normal(sd=2)"},
        "beta",
        {"family": "ordered_beta", "bounds": [0, 100]},
        {"family": "beta_binomial", "trials": "tried"},
    ),
    "hurdle gamma, hurdle log-normal, nominal": make_family_case(
        SHAPE_PRIOR | make_sd_keys("residual"),
        {"family": "hurdle_gamma", "zero": "x"},
        "hurdle_log_normal",
        {"family": "nominal", "levels": ["a", "b", "c"]},
    ),
    "links": make_family_case(
        {"centred_cutpoints": "normal(sd=1)"},
        {"family": "bernoulli", "link": "probit"},
        {"family": "binomial", "trials": "tried", "link": "cloglog"},
        *({"family": "ordinal", "levels": [1, 2, 3], "link": link} for link in ("probit", "cloglog")),
    ),
    "dispersion": make_family_case(
        {},
        {"family": "gaussian", "dispersion": "x + (1 | subject)"},
        {"family": "gamma", "dispersion": "x"},
        {"family": "negative_binomial", "dispersion": "x", "censor_above": 4},
    ),
    "dispersion of student t, log-normal and zero parts": make_family_case(
        DF_PRIOR,
        *(
            {"family": name, "dispersion": "x"}
            for name in (
                "student_t",
                "log_normal",
                "hurdle_gamma",
                "hurdle_log_normal",
                "hurdle_negative_binomial",
                "zero_inflated_negative_binomial",
            )
        ),
    ),
    "dispersion of beta families": make_family_case(
        {"coefficients.dispersion.Intercept": "normal(mean=3, sd=0.4)", "cutpoints": "normal(sd=2)"},
        {"family": "beta", "dispersion": "x"},
        {"family": "ordered_beta", "dispersion": "x"},
        {"family": "beta_binomial", "trials": "tried", "dispersion": "x"},
    ),
    "student t, log-normal, gamma, known sd": make_family_case(
        SHAPE_PRIOR | DF_PRIOR | make_sd_keys("residual") | {"scale": SD_PRIOR},
        "student_t",
        "log_normal",
        "gamma",
        {"family": "gaussian", "known_sd": "error"},
    ),
    "censoring": make_family_case(
        SHAPE_PRIOR | make_sd_keys("residual"),
        {"family": "gaussian", "censor_below": -0.5},
        {"family": "log_normal", "censor_below": 0.5, "censor_above": 3},
        {"family": "negative_binomial", "censor_above": 3},
    ),
    "truncation": make_family_case(
        SHAPE_PRIOR | make_sd_keys("residual"),
        {"family": "gaussian", "truncate_below": -0.5},
        {"family": "gamma", "truncate_above": 3},
        {"family": "poisson", "truncate_below": 1},
    ),
}


def make_event(name, formula, **keys):
    return {"name": name, "formula": formula, "time": "end", "indicator": f"status == '{name}'"} | keys


def make_event_study(outcomes, events, priors, **row_keys):
    """Time runs from 0 to 1, so that a hazard near 1 gives most subjects an event."""
    priors = {"coefficients": COEFFICIENT_PRIOR, "id.sd": SD_PRIOR, **priors}
    model = {"subject": "id", "time": "t", "outcome": outcomes, "event": events, "priors": priors}
    rows = {"times": [0, 0.25, 0.5, 0.75], "arms": {"arm": {"control": 1, "treated": 1}}, **row_keys}
    return model, {"subjects": 40, "rows": rows, "follow_up": {"duration": 1, "loss_rate": 0.3}}


SHAPE_PRIOR = "log_normal(meanlog=0, sdlog=0.3)"
EVENTS = {
    "value and slope, with competing Weibull and spline hazards": make_event_study(
        [make_outcome("y ~ t + (1 + t | id)")],
        [make_event("death", "arm * value(y)", baseline="weibull"), make_event("cure", "slope(y)")],
        {"residual.sd": SD_PRIOR, "shape": SHAPE_PRIOR, "smooth_sd": SD_PRIOR},
    ),
    "area of a count, with strata and delayed entry": make_event_study(
        [make_outcome("y ~ t + (1 | id)", "poisson")],
        [make_event("death", "strata(arm) + area(y)", baseline="weibull", entry="entry")],
        {"shape": SHAPE_PRIOR},
        shares={"entry": {0: 1, 0.2: 1}},
    ),
    "recurrences with a frailty, death and interval-censored dropout": make_event_study(
        [make_outcome("y ~ t + (1 | id)")],
        [
            make_event("flare", "(1 | id)", baseline="weibull", recurrent=True),
            make_event("death", "1", baseline="weibull", time="exit", indicator="died"),
            {"name": "dropout", "formula": "value(y)", "baseline": "weibull", "dropout": True},
        ],
        {"residual.sd": SD_PRIOR, "shape": SHAPE_PRIOR},
    ),
}
