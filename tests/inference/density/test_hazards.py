"""The compiled hazard terms and their gradients equal the dense reference."""

import density_checks
import numpy as np
import pytest
from event_data import DEATH, MARKER, make_event_data, make_joint_model
from scipy.special import logsumexp

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.conditional.likelihood import SubjectLikelihood
from longwise.model.events import compute_event_log_likelihood
from longwise.model.parameters import unflatten_values
from longwise.model.structure import MAIN

WEIBULL = {"baseline": "weibull"}
MIXED_OUTCOMES = [
    MARKER,
    {"formula": "n ~ t + (1 | id)", "family": "poisson"},
    {"formula": "grade ~ t + arm + (1 | id)", "family": "ordinal"},
]
RELAPSE = {"name": "relapse", "time": "relapse_time", "indicator": "relapse", "recurrent": True}
DROPOUT = {"name": "dropout", "dropout": True, "formula": "arm + value(y)"}
MODELS = {
    "value, weibull": make_joint_model("arm + age + value(y)", **WEIBULL),
    "value, spline": make_joint_model("arm + value(y)"),
    "slope and area": make_joint_model("slope(y) + area(y)", **WEIBULL),
    "interactions": make_joint_model("arm * value(y) + age:slope(y) + arm:t + offset(age / 100)"),
    "splines of time": make_joint_model(
        "value(y) + slope(y) + area(z)",
        [{"formula": "y ~ arm * ns(t, 2) + (1 + t | id)"}, {"formula": "z ~ s(t, k=4) + (1 | id)"}],
        **WEIBULL,
    ),
    "hinge": make_joint_model("slope(y)", [{"formula": "y ~ t + pmax(t - 1, 0) + (1 + t | id)"}]),
    "families": make_joint_model("value(y) + value(n) + area(grade)", MIXED_OUTCOMES, **WEIBULL),
    "frailty": make_joint_model("arm + (1 | id)"),
    "delayed entry": make_joint_model("value(y)", entry="entry", **WEIBULL),
    "strata, weibull": make_joint_model("strata(arm) + value(y)", **WEIBULL),
    "strata, spline": make_joint_model("strata(arm) + age + value(y)"),
    "nested and crossed": make_joint_model(
        "value(y) + (1 | nurse)", [{"formula": "y ~ t + (1 | id) + (1 | site) + (0 + t | nurse)"}], **WEIBULL
    ),
    "process in another outcome": make_joint_model(
        "value(y)", [MARKER, {"formula": "z ~ ar1(t | id)"}], **WEIBULL
    ),
    "residual structure": make_joint_model(
        "value(y)", [{"formula": "y ~ t + (1 | id)", "residual": "ar1(t | id)"}], **WEIBULL
    ),
    "competing": make_joint_model()
    | {
        "event": [
            DEATH | {"formula": "value(y)"},
            DEATH | {"name": "move", "indicator": "status == 'moved'", "formula": "slope(y)"} | WEIBULL,
        ]
    },
    "recurrent and terminal": make_joint_model()
    | {"event": [RELAPSE | {"formula": "value(y) + (1 | id)"} | WEIBULL, DEATH | WEIBULL]},
    "dropout": make_joint_model() | {"event": [DROPOUT]},
    "alone": make_joint_model("arm + s(age, k=4)", [], entry="entry"),
    "alone, with a frailty": make_joint_model("arm + (1 | site)", [], **WEIBULL),
}


@pytest.mark.parametrize("name", MODELS)
def test_density_and_gradient_equal_reference(name):
    prepared_model = load_and_prepare_model(MODELS[name], make_event_data())
    density_checks.assert_equals_reference(
        prepared_model.design, prepared_model.priors, np.random.default_rng(0)
    )


def test_compressed_rows_give_the_same_density():
    data = make_event_data(40).assign(end=4.0)
    data = data.loc[data.index.repeat(3)].assign(y=lambda frame: frame["y"] + np.arange(len(frame)) % 3)
    prepared_model, rng = load_and_prepare_model(MODELS["value, weibull"], data), np.random.default_rng(0)
    target = density_checks.build_target(prepared_model.design, prepared_model.priors, allow_compression=True)
    assert len(target.density.design.records[MAIN]) < len(data)
    target.structured_design = prepared_model.design
    positions = [density_checks.draw_position(target, rng) for _ in range(2)]
    density_checks.assert_constant(
        [
            density_checks.compute_joint_difference(target, prepared_model.priors, point, rng)
            for point in positions
        ]
    )


def test_subject_likelihood_integrates_the_frailty():
    prepared_model = load_and_prepare_model(make_joint_model("arm + (1 | id)", []), make_event_data())
    design, rng = prepared_model.design, np.random.default_rng(0)
    target = density_checks.build_target(design, prepared_model.priors)
    values = unflatten_values(
        design, target.compute_reported_values(density_checks.draw_position(target, rng))
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    frailties = np.broadcast_to(values.sd["id"] * nodes[:, None, None], (80, 12, 1))
    log_likelihoods = compute_event_log_likelihood(design.events[0], values.coefficients, {"id": frailties})
    expected = logsumexp(log_likelihoods, axis=0, b=weights[:, None] / weights.sum())

    likelihood = SubjectLikelihood(design, prepared_model.priors, design.groups["id"].level[MAIN])
    likelihood.set_globals(values, {})
    likelihood.fit_sites(rng)
    ratios = np.exp(likelihood.draw_log_weights(rng, 1000) - expected)
    assert (np.abs(ratios.mean(axis=0) - 1) < 4 * ratios.std(axis=0) / np.sqrt(len(ratios))).all()
