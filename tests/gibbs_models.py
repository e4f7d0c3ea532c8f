"""Small models that together exercise every step of longwise.inference.gibbs."""

import numpy as np
import pandas as pd

from longwise.api.fitting import load_and_prepare_model

INFORMATIVE_PRIOR = "normal(mean=0, sd=1)"
ENROLMENT_RULES = [
    {"at_least_one": ["n_pos", "n_neg"], "where": "visit == 0", "subject": "id"},
    {"at_least_one": ["acts"], "where": "visit == 0 and (status == 'neg' or steady == 1)", "subject": "id"},
]


def simulate_survey(subject_count, rate):
    """At most two partners are listed, and some counts, totals and visits are missing."""
    rng, visits, partners = np.random.default_rng(2), [], []
    for subject in range(subject_count):
        subject_effect = rng.normal(0, 0.5)
        for visit in [0, *np.flatnonzero(rng.random(3) < 0.7) + 1]:
            counts = rng.poisson(np.exp(subject_effect + 0.3), 2) + np.array([0, visit == 0])
            status = rng.permutation(np.repeat(["pos", "neg"], counts))
            acts = rng.poisson(rate * np.exp(subject_effect + rng.normal(0, 0.7, len(status)))).astype(float)
            if visit == 0:
                negative_partner_index = np.flatnonzero(status == "neg")[-1]
                acts[negative_partner_index] = max(acts[negative_partner_index], 1)
            visits.append((subject, visit, *counts, acts.sum() if rng.random() < 0.7 else np.nan))
            acts[rng.random(len(acts)) < 0.2] = np.nan
            partners += [
                (subject, visit, k, status[k], rng.integers(2), acts[k]) for k in range(len(acts))[:2]
            ]
    return (
        pd.DataFrame(visits, columns=["id", "visit", "n_pos", "n_neg", "total"]),
        pd.DataFrame(partners, columns=["id", "visit", "partner", "status", "steady", "acts"]),
    )


def prepare_nested_model(count_terms, act_terms, priors, subject_count, rate):
    visits, partners = simulate_survey(subject_count, rate)
    units = {
        "within": ["id", "visit"],
        "type": "status",
        "counts": {"pos": "n_pos", "neg": "n_neg"},
        "unlisted": {"steady": 0},
    }
    outcomes = [{"formula": f"{name} ~ {count_terms}"} for name in ("n_pos", "n_neg")]
    outcomes.append({"formula": f"acts ~ {act_terms}", "per": "partner", "by": "status", "total": "total"})
    model = {
        "units": {"partner": units},
        "outcome": [outcome | {"family": "poisson"} for outcome in outcomes],
        "enrolled": ENROLMENT_RULES,
        "priors": priors,
    }
    return load_and_prepare_model(model, visits, {"partner": partners})


def prepare_trial_model():
    priors = {
        "coefficients": INFORMATIVE_PRIOR,
        "ar1.innovation": "inverse_wishart(df=10, scale=1.5)",
        "ar1.autocorrelation": "uniform(lower=-0.5, upper=0.8)",
        "partner.covariance": "inverse_wishart(df=6, scale=2)",
    }
    process_term = "ar1(visit | id)"
    return prepare_nested_model(
        f"visit + {process_term}", f"1 + shared(steady) + {process_term} + (1 | partner)", priors, 14, 3
    )


def prepare_low_rate_model():
    """Rates are low, so that many subjects satisfy an enrolment constraint through a latent count alone."""
    return prepare_nested_model("1", "1 + shared(steady)", {"coefficients": INFORMATIVE_PRIOR}, 80, 0.3)


def simulate_panel(subject_count=12, visit_count=5):
    rng, row_count = np.random.default_rng(3), subject_count * visit_count
    subject = np.repeat(np.arange(subject_count), visit_count)
    t = np.tile(np.arange(visit_count), subject_count)
    predictor = rng.normal(1, 0.6, subject_count)[subject] + rng.normal(0.1, 0.15, subject_count)[subject] * t
    data = pd.DataFrame({"id": subject, "site": subject % 4, "t": t, "x": rng.normal(size=row_count)})
    data = data.assign(
        y=30 * rng.normal(predictor, 0.4), z=rng.normal(predictor), count=rng.poisson(np.exp(predictor))
    )
    data = data.assign(se=rng.uniform(0.8, 1.3, row_count), date=1e7 + t)
    data.loc[::7, "y"] = np.nan
    return data[rng.random(row_count) < 0.9]


def prepare_panel_model(formula, priors=None, **options):
    return load_and_prepare_model(formula, simulate_panel(), priors=priors or {}, **options)


def prepare_cowles_model(group_operator, precision):
    gamma_prior, vague_prior = "gamma(shape=0.001, rate=0.001)", "normal(mean=0, precision=1e-6)"
    priors = {"coefficients": vague_prior, "residual.precision": gamma_prior, "id.precision": precision}
    return prepare_panel_model(f"y ~ t + (1 + t {group_operator} id)", priors)


def prepare_two_outcome_model():
    outcomes = [{"formula": "y ~ t + (1 | id)"}, {"formula": "z ~ x + (1 | id)", "known_sd": "se"}]
    priors = {"coefficients.x": "fixed(value=0.2)", "id.correlation": "lkj(eta=3)"}
    return load_and_prepare_model(
        {"outcome": outcomes, "priors": priors | {"residual.variance": "exponential(rate=0.01)"}},
        simulate_panel(),
    )


MODELS = {
    "trial": prepare_trial_model,
    "low rates": prepare_low_rate_model,
    "wishart": lambda: prepare_cowles_model("|", "dwish(R=[[400, 0], [0, 20]], df=3)"),
    "gammas": lambda: prepare_cowles_model("||", "gamma(shape=2, rate=50)"),
    "default normal": lambda: prepare_panel_model("y ~ date + x + (1 + t | id)"),
    "two outcomes": prepare_two_outcome_model,
    "default counts": lambda: prepare_panel_model("count ~ date + x + (1 + t | id)", family="poisson"),
    "groups and process": lambda: prepare_panel_model(
        "count ~ t + (1 | site) + (1 | id) + ar1(t | id)",
        {
            "site.sd": "log_normal(meanlog=-1, sdlog=0.5)",
            "id.precision": "gamma(shape=3, rate=0.5)",
            "ar1.sd": "half_normal(sd=0.5)",
            "ar1.autocorrelation": "beta(a=2, b=3)",
        },
        family="poisson",
    ),
}
