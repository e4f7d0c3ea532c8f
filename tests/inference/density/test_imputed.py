"""The density of a model with `mi()` equals the dense reference density of the completed data."""

from functools import partial
from types import SimpleNamespace

import density_checks
import numpy as np
import pytest
from design_helpers import make_design, make_panel_data

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.density.reporting import DrawReporter
from longwise.model.parameters import list_parameters

SUBJECT_MODEL = {"formula": "u | mi() ~ arm"}
MODELS = {
    "subject level": [{"formula": "y ~ mi(u) * factor(t) + arm + (1 | id)"}],
    "visit level": [{"formula": "y ~ mi(x) * arm + t + (1 + t | id)"}],
    "product": [{"formula": "y ~ mi(x) * mi(u) + (1 | id)"}],
    "transformed": [
        {"formula": "y ~ mi(log(w)) + (1 | id)"},
        {"formula": "log(w) ~ t", "family": "student_t"},
    ],
    "crossed": [{"formula": "n ~ mi(u) + (1 | id) + (1 | a)", "family": "poisson"}, SUBJECT_MODEL],
    "zero part": [{"formula": "n ~ mi(x) + (1 | id)", "family": "zero_inflated_poisson", "zero": "mi(u)"}],
    "ordinal": [{"formula": "grade ~ mi(u) + (1 | id)", "family": "ordinal"}],
    "shared": [
        {"formula": "y ~ shared(mi(u)) + ar1(t | id)"},
        {"formula": "z ~ shared(mi(u)) + ar1(t | id)"},
    ],
    "dispersion": [{"formula": "y ~ mi(u) + (1 | id)", "dispersion": "mi(u)"}],
    "var1": [{"formula": f"{name} ~ mi(u)", "residual": "var1(t | id)"} for name in "yz"],
    "mmrm": [{"formula": "y ~ mi(u) * factor(t) + arm", "residual": "us(t | id)"}],
    "mmrm covariate": [{"formula": "y ~ mi(x) + (1 | id)"}, {"formula": "x ~ 1", "residual": "ar1(t | id)"}],
}


def make_incomplete_data():
    data, rng = make_panel_data(subjects=10, visits=3), np.random.default_rng(2)
    return data.assign(
        u=np.repeat(np.where(np.arange(10) % 3 == 1, np.nan, rng.normal(2, 1, 10)), 3),
        x=data["x"].mask(data.index % 4 == 1),
        w=data["w"].mask(data.index % 5 == 2),
        y=data["y"].mask(data.index % 7 == 3),
        n=rng.poisson(1.5, len(data)),
        grade=rng.integers(1, 4, len(data)),
    )


def compute_imputed_values(target, position):
    transform = target.density.transform
    return DrawReporter(transform, target.context.tape).compute_values(position[None])[
        0, transform.reported.size :
    ]


def compute_difference(target, prepared_model, data, position, rng):
    """Return the log density minus that of the reference, whose design is rebuilt from the completed data."""

    compute_imputed = partial(compute_imputed_values, target)
    design, imputed, completed = prepared_model.design, compute_imputed(position), data.copy()
    for covariate in design.imputed_covariates:
        is_imputed = covariate.value_index >= 0
        values = imputed[covariate.value_index[is_imputed]]
        completed.loc[is_imputed, covariate.column] = np.exp(values) if "log" in covariate.name else values
    completed_design = make_design(prepared_model.model, completed, reference_design=design)
    assert not completed_design.imputed_value_count
    assert list_parameters(completed_design) == list_parameters(design)

    columns = np.flatnonzero(np.array(target.density.transform.kinds) == "imputed")
    conditional_target = SimpleNamespace(
        density=SimpleNamespace(design=completed_design),
        active_mask=target.active_mask & ~np.isin(np.arange(len(position)), columns),
        compute_reported_values=target.compute_reported_values,
        compute_effects=target.compute_effects,
        evaluate_log_density=target.evaluate_log_density,
    )
    log_jacobian = np.linalg.slogdet(density_checks.compute_jacobian(compute_imputed, position, columns))[1]
    priors = prepared_model.priors
    return density_checks.compute_joint_difference(conditional_target, priors, position, rng) - log_jacobian


@pytest.mark.parametrize("name", MODELS)
def test_density_and_gradient_equal_reference(name):
    data, rng = make_incomplete_data(), np.random.default_rng(3)
    prepared_model = load_and_prepare_model({"outcome": MODELS[name]}, data)
    assert prepared_model.design.imputed_value_count
    target, differences = density_checks.build_target(prepared_model.design, prepared_model.priors), []
    for is_adapted in False, True:
        if is_adapted:
            density_checks.adapt_sites(target, rng)
        position = density_checks.draw_position(target, rng)
        if name != "var1":  # Its residual nugget is too small for single precision.
            density_checks.assert_float32_gradient_is_close(target, position)
        # The nugget also leaves rounding errors of 1e-9 in the log density, which short steps would amplify.
        differentiate = (
            density_checks.extrapolate_jacobian if name == "var1" else density_checks.compute_jacobian
        )
        density_checks.assert_gradient_equals_differences(target, position, rng, differentiate=differentiate)
        differences.append(compute_difference(target, prepared_model, data, position, rng))
    density_checks.assert_constant(differences)


def test_checkpoint_restores_adaptation_in_progress():
    prepared_model = load_and_prepare_model({"outcome": MODELS["product"]}, make_incomplete_data())
    original, restored = (
        density_checks.build_target(prepared_model.design, prepared_model.priors) for _ in range(2)
    )
    rng = np.random.default_rng(4)
    for _ in range(6):
        original.accumulate_draw(position := density_checks.draw_position(original, rng))
    initial_values = compute_imputed_values(original, position)
    restored.restore_state({name: array.copy() for name, array in original.get_state().items()})
    for target in original, restored:
        target.update_sites(is_stationary=True)
    np.testing.assert_array_equal(
        compute_imputed_values(restored, position), compute_imputed_values(original, position)
    )
    assert (compute_imputed_values(restored, position) != initial_values).all()
