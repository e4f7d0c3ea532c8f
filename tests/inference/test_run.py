"""Stopping, retrying, thinning, threads, and resuming from a checkpoint."""

import json
import math
import pickle
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from random_models import STRUCTURES, build_random_design
from small_studies import simulate_growth_data

from longwise.design.priors.resolution import resolve_priors
from longwise.errors import LimitError, ModelError
from longwise.inference import run
from longwise.inference.chain_runner import ChainRunner
from longwise.inference.chains import ModelChain
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget
from longwise.inference.diagnostics import compute_diagnostics
from longwise.inference.hmc import chain as hmc_chain
from longwise.inference.run import sample_posterior
from longwise.inference.samples import check_convergence
from longwise.inference.settings import Settings


class FakeChain:
    """A chain whose draws are an AR(1) series, and which diverges until its step size is halved enough times."""

    statistic_names = ("diverging", "halvings")
    warm_up_progress = (0, 0)
    can_defer_effects, can_share_adaptation = True, False

    def __init__(self, rng, autocorrelation, required_halvings):
        self.rng, self.autocorrelation, self.required_halvings = rng, autocorrelation, required_halvings
        self.x, self.halvings, self.draw_count = rng.standard_normal(2), 0, 0

    def draw_samples(self, max_count):
        self.x = self.autocorrelation * self.x + np.sqrt(
            1 - self.autocorrelation**2
        ) * self.rng.standard_normal(2)
        self.draw_count += 1
        return [self.x], [
            (self.halvings < self.required_halvings and self.draw_count % 20 == 0, self.halvings)
        ]

    def capture_effects(self, index):
        return lambda _, value=self.x[0]: {"id": np.full((30, 1), value)}

    def reduce_step_size(self):
        self.halvings += 1

    def make_worker(self):
        return None

    def get_state(self):
        fields = [list(self.x), self.halvings, self.draw_count, self.rng.bit_generator.state]
        return {"fields": np.array(json.dumps(fields))}

    def restore_state(self, state):
        x, self.halvings, self.draw_count, self.rng.bit_generator.state = json.loads(str(state["fields"]))
        self.x = np.array(x)


class MemoryCheckpointStore(list):
    def save(self, state):
        self.append({name: array.copy() for name, array in state.items()})

    def load(self):
        return self[-1] if len(self) else None

    def __bool__(self):
        return True


@pytest.fixture
def sample_fake_chains(monkeypatch):
    design = make_design("count ~ 1 + (1 | id)", simulate_growth_data(), family="poisson")

    def run_sampler(autocorrelation=0.0, required_halvings=0, checkpoints=None, **settings):
        def make_chains(design, priors, settings, rngs):
            return [FakeChain(rng, autocorrelation, required_halvings) for rng in rngs]

        monkeypatch.setattr(run, "make_chains", make_chains)
        run_settings = Settings(seed=1, threads=1, **settings)
        return sample_posterior(design, resolve_priors(design, {}), run_settings, checkpoints=checkpoints)

    return run_sampler


def test_run_stops_at_first_passing_convergence_check(sample_fake_chains):
    values = sample_fake_chains(autocorrelation=0.85).values
    draw_count, failed_check_count = 250, 0
    while not check_convergence(compute_diagnostics(values[:, :draw_count])).all():
        assert draw_count < values.shape[1]
        draw_count, failed_check_count = math.ceil(draw_count * 1.2), failed_check_count + 1
    assert failed_check_count > 2
    assert values.shape[1] == draw_count


def test_unconverged_run_stops_at_max_draws(sample_fake_chains):
    assert sample_fake_chains(autocorrelation=0.999, max_draws=700).values.shape == (4, 700, 2)


@pytest.mark.parametrize("draws", [4, 777])
def test_fixed_draw_count_is_exact(sample_fake_chains, draws):
    assert sample_fake_chains(draws=draws, chains=3).values.shape == (3, draws, 2)


@pytest.mark.parametrize("draws", [None, 60])
@pytest.mark.parametrize(("required_halvings", "expected_retries"), [(0, 0), (2, 2), (3, 3), (4, 3)])
def test_draws_are_discarded_after_a_divergence_at_most_three_times(
    sample_fake_chains, draws, required_halvings, expected_retries
):
    samples = sample_fake_chains(required_halvings=required_halvings, draws=draws)
    assert samples.retry_count == expected_retries
    assert (samples.statistics["halvings"] == expected_retries).all()
    assert bool(samples.divergence_count) == (required_halvings > 3)
    assert samples.values.shape[1] == (draws or samples.values.shape[1])


@pytest.mark.parametrize("draws", [100, 251, 1300])
def test_thinned_effects_match_their_draw_indices(sample_fake_chains, draws):
    samples = sample_fake_chains(draws=draws, required_halvings=1)
    indices = samples.effect_draw_indices
    assert min(draws, 125) <= len(indices) <= 250
    assert np.array_equal(indices, np.arange(0, draws, indices[1]))
    assert np.array_equal(samples.effects["id"][..., 0, 0], samples.values[:, indices, 0].astype(np.float32))


def test_retained_value_limit_is_checked_before_sampling(sample_fake_chains, monkeypatch):
    monkeypatch.setattr("longwise.limits.MAX_RETAINED_VALUES", 800)
    with pytest.raises(LimitError, match="at most 100 draws"):
        sample_fake_chains(draws=101)


@pytest.mark.parametrize(
    "options",
    [{"chains": 0}, {"draws": 3}, {"draws": 2.5}, {"seed": -1}, {"threads": True}, {"method": "nuts"}],
)
def test_error_names_invalid_setting(options):
    with pytest.raises(ModelError, match=next(iter(options))):
        Settings(**options)


def assert_same_samples(first, second):
    assert np.array_equal(first.values, second.values)
    np.testing.assert_equal(first.statistics, second.statistics)
    np.testing.assert_equal(dict(first.effects), dict(second.effects))


def test_resuming_from_any_checkpoint_reproduces_samples(sample_fake_chains, monkeypatch):
    options, store = {"autocorrelation": 0.6, "required_halvings": 2, "chains": 2}, MemoryCheckpointStore()
    with monkeypatch.context() as patch:
        patch.setattr(run, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(run, "_CHECKPOINT_FRACTION", 0)
        uninterrupted = sample_fake_chains(checkpoints=store, **options)
    assert len(store) > 8
    for state in store:
        resumed = sample_fake_chains(checkpoints=MemoryCheckpointStore([state]), **options)
        assert_same_samples(uninterrupted, resumed)
        assert resumed.retry_count == 2


@pytest.fixture(params=["nuts", "static", "large", "alternating"])
def hmc_algorithm(request, monkeypatch):
    for name in "_MAX_INITIAL_AUTOCORRELATION", "_MAX_ADAPTED_AUTOCORRELATION":
        monkeypatch.setattr(hmc_chain, name, -1 if request.param == "nuts" else 1)
    if request.param in ("large", "alternating"):
        monkeypatch.setattr(hmc_chain, "_MIN_BLOCK_COUNT", 0 if request.param == "alternating" else np.inf)
        monkeypatch.setattr(hmc_chain, "_MIN_LARGE_DIMENSION", 0)
        monkeypatch.setattr(hmc_chain, "_GRADIENT_COST_THRESHOLD", 0)


@pytest.mark.usefixtures("hmc_algorithm")
def test_draws_are_independent_of_thread_count(monkeypatch):
    """With more threads than chains, the excess threads compute chunks of each gradient."""
    monkeypatch.setattr("longwise.inference.density.layout.tiling._TILE_FLOATS", 1)
    monkeypatch.setattr("longwise.inference.density.target._MIN_PARALLEL_COST", 0)
    workers, make_worker = [], DensityTarget.make_worker
    monkeypatch.setattr(
        DensityTarget, "make_worker", lambda self: workers.append(make_worker(self)) or workers[-1]
    )
    design = make_design("count ~ t + (1 | id)", simulate_growth_data(64), family="poisson")
    priors = resolve_priors(design, {})
    assert ModelDensity(design, priors).layout.program.chunk_count > 1
    single_threaded, *multithreaded = (
        sample_posterior(design, priors, Settings(1, chains=2, draws=30, threads=thread_count))
        for thread_count in (1, 2, 3)
    )
    assert any(workers)
    for samples in multithreaded:
        assert_same_samples(single_threaded, samples)


def make_runner(density, seed):
    chain = ModelChain(DensityTarget(density), np.random.default_rng(seed))
    return ChainRunner(chain, np.random.SeedSequence(1), max_effect_draws=4, min_draw_count=6)


@pytest.mark.parametrize(("rate", "expects_surrogate"), [(5, True), (5e8, False)])
def test_float32_surrogate_is_used_only_if_accurate_and_until_divergence(
    rate, expects_surrogate, monkeypatch
):
    monkeypatch.setattr(hmc_chain, "_GRADIENT_COST_THRESHOLD", 0)
    rng, ids = np.random.default_rng(1), np.arange(10_000) // 2
    counts = rng.poisson(rate * np.exp(rng.normal(0, 0.3, 5000))[ids])
    design = make_design("count ~ 1 + (1 | id)", pd.DataFrame({"id": ids, "count": counts}), family="poisson")
    runner = make_runner(ModelDensity(design, resolve_priors(design, {})), 1)
    runner.advance(1, np.inf)
    assert runner.chain._tuning.is_static
    assert runner.chain._tuning.use_surrogate is expects_surrogate
    runner.chain.reduce_step_size()
    assert not runner.chain._tuning.use_surrogate


@pytest.mark.usefixtures("hmc_algorithm")
@pytest.mark.parametrize(
    "name", ["the trial's shape", "crossed slopes", "crossed, gaussian", "ar1, gaussian"]
)
def test_restored_chain_reproduces_draws(name, monkeypatch):
    """The chain is restored before each of the first 90 steps, which are the most varied, and every third after."""
    design = build_random_design(STRUCTURES[name], np.random.default_rng(1), subjects=8)
    density, ticks = ModelDensity(design, resolve_priors(design, {})), count()
    monkeypatch.setattr(hmc_chain, "_MAX_WINDOW_SCALE", 1)
    monkeypatch.setattr("longwise.inference.hmc.kernel._MAX_BATCH_SIZE", 1)
    monkeypatch.setattr(
        "longwise.inference.chain_runner.time", type("Clock", (), {"monotonic": lambda: next(ticks)})
    )
    uninterrupted, restored = make_runner(density, 1), make_runner(density, 1)
    uninterrupted.advance(20, np.inf)
    for step_index in count():
        if restored.has_draws(20):
            break
        if step_index < 90 or step_index % 3 == 0:
            state = {key: array.copy() for key, array in restored.get_state().items()}
            restored = make_runner(density, 2)
            restored.restore_state(state, list(design.groups))
        restored.advance(20, 1.5)
    assert step_index > 40
    assert np.array_equal(uninterrupted.values, restored.values)
    np.testing.assert_equal(uninterrupted.effects.stack_draws(), restored.effects.stack_draws())


def prepare_count_model():
    design = make_design("count ~ t + (1 | id)", simulate_growth_data(), family="poisson")
    return design, resolve_priors(design, {})


def test_resuming_around_the_shared_adaptation_reproduces_samples(monkeypatch):
    """A checkpoint computes the pending effects, so this also compares them with those computed after the run."""
    monkeypatch.setattr("longwise.inference.hmc.kernel._MAX_BATCH_SIZE", 2)
    settings, store, ticks = Settings(1, chains=3, draws=30, threads=1), MemoryCheckpointStore(), count()
    expected = sample_posterior(*prepare_count_model(), settings)
    with monkeypatch.context() as patch:
        patch.setattr(run, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(run, "_CHECKPOINT_FRACTION", 0)
        patch.setattr(
            "longwise.inference.chain_runner.time", SimpleNamespace(monotonic=lambda: next(ticks) / 50)
        )
        assert_same_samples(expected, sample_posterior(*prepare_count_model(), settings, checkpoints=store))
    first_follower_index = next(
        index for index, state in enumerate(store) if '"is_follower": true' in str(state["1.chain.numbers"])
    )
    for state in store[3], *store[first_follower_index - 1 : first_follower_index + 2], store[-3]:
        checkpoints = MemoryCheckpointStore([state])
        assert_same_samples(
            expected, sample_posterior(*prepare_count_model(), settings, checkpoints=checkpoints)
        )


def test_effects_are_computed_on_first_use_and_pickled_whole(monkeypatch):
    calls, compute_effects = [], DensityTarget.compute_effects
    monkeypatch.setattr(
        DensityTarget, "compute_effects", lambda *arguments: calls.append(1) or compute_effects(*arguments)
    )
    samples = sample_posterior(*prepare_count_model(), Settings(1, chains=2, draws=10, threads=1))
    assert list(samples.effects) == ["id"]
    assert not calls
    assert_same_samples(samples, pickle.loads(pickle.dumps(samples)))
    assert len(calls) == 20
