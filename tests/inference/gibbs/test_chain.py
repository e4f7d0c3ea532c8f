import re

import numpy as np
import pytest
from gibbs_models import MODELS, prepare_panel_model, simulate_panel

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.errors import ModelError
from longwise.inference.gibbs.chain import GibbsChain
from longwise.inference.gibbs.selection import build_gibbs_model
from longwise.inference.settings import Settings


def advance_chain(chain):
    completed_cost, total_cost = chain.warm_up_progress
    if completed_cost < total_cost:
        return chain.run_warm_up_step()
    return tuple(rows[0] for rows in chain.draw_samples(1))


@pytest.mark.parametrize("name", ["trial", "two outcomes"])
@pytest.mark.parametrize("checkpoint_step", [10, 150, 450])
def test_restored_chain_reproduces_draws(name, checkpoint_step):
    prepared_model = MODELS[name]()
    model = build_gibbs_model(prepared_model.design, prepared_model.priors)
    original, restored = (GibbsChain(model, np.random.default_rng(seed), True) for seed in (1, 2))
    for _ in range(checkpoint_step):
        advance_chain(original)
    state = original.get_state()
    expected = [advance_chain(original) for _ in range(200)]
    restored.restore_state(state)
    np.testing.assert_equal([advance_chain(restored) for _ in range(200)], expected)
    np.testing.assert_equal(restored.get_state(), original.get_state())


def test_fit_converges_and_depends_on_extra_steps_but_not_threads():
    def fit_summary(**options):
        model_options = {"family": "poisson", "method": "gibbs", "seed": 1, "progress": False}
        fit = longwise.fit("count ~ t + (1 | id)", simulate_panel(), **model_options, **options)
        assert fit.converged
        return fit.summary

    assert fit_summary(threads=1).equals(fit_summary(threads=2))
    assert not fit_summary(extra_steps=False).equals(fit_summary())


def test_thinning_is_higher_without_extra_steps():
    def get_thinning(extra_steps):
        prepared_model = load_and_prepare_model(
            "count ~ t + (1 | id)",
            simulate_panel().assign(count=lambda data: 20 * data["count"]),
            family="poisson",
        )
        chain = GibbsChain(
            build_gibbs_model(prepared_model.design, prepared_model.priors),
            np.random.default_rng(1),
            extra_steps,
        )
        while (sample := advance_chain(chain)) is None:
            pass
        return sample[1][chain.statistic_names.index("sweeps")]

    assert get_thinning(False) > 4 * get_thinning(True)


@pytest.mark.parametrize(
    ("formula", "model_options", "expected_text"),
    [
        ("y ~ t + ar1(t | id)", {}, "ar1 with a gaussian outcome"),
        ("y ~ t + (1 | id) + (1 | site)", {}, "'site'"),
        ("z ~ t", {"truncate_below": -100}, "'truncate_below' in the outcome 'z'"),
        ("count ~ t + car1(t | id)", {"family": "poisson"}, "car1"),
        ("count ~ t", {"family": "negative_binomial"}, "the family negative_binomial of 'count'"),
        (
            "y ~ t",
            {"priors": {"coefficients.t": "cauchy(scale=1)"}},
            "coefficient 't'. Give coefficients normal",
        ),
        ("y ~ t + (1 + t | id)", {"priors": {"id.correlation": "fixed(value=0.3)"}}, "correlation in 'id'"),
    ],
)
def test_error_names_unsupported_feature(formula, model_options, expected_text):
    prepared_model = prepare_panel_model(formula, **model_options)
    with pytest.raises(ModelError, match=f"gibbs does not support .*{re.escape(expected_text)}"):
        build_gibbs_model(prepared_model.design, prepared_model.priors)


def test_mixed_families_raise_error():
    outcomes = [{"formula": "y ~ t"}, {"formula": "count ~ t", "family": "poisson"}]
    with pytest.raises(ModelError, match=r"'y' \(gaussian\) and 'count' \(poisson\)"):
        longwise.fit({"outcome": outcomes}, simulate_panel(), method="gibbs", progress=False)


def test_disabling_extra_steps_requires_gibbs():
    with pytest.raises(ModelError, match="Only the method gibbs"):
        Settings(extra_steps=False)
