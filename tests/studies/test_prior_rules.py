"""A study of a stored fit's model uses the rules for default priors that were stored with that fit."""

from dataclasses import replace

import pytest
from small_studies import run_short_fit, simulate_growth_data

import longwise
from longwise.posterior.result import prepare_model
from longwise.priors.rules import DEFAULT_PRIOR_RULES
from longwise.studies import calibration, power
from longwise.studies.replicate import fit_replicate

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
RUN_OPTIONS = {"replicates": 2, "seed": 1, "chains": 1, "max_draws": 100, "workers": 1, "progress": False}
STORED_RULES = replace(DEFAULT_PRIOR_RULES, coefficient_sd=0.75, intercept_sd=1.25)


def save_fit_with_stored_rules(directory, **keys):
    fit = run_short_fit("y ~ x", simulate_growth_data(), **keys)
    fit.prepared_model = prepare_model(fit.model, fit.prepared_model.tables, prior_rules=STORED_RULES)
    fit.save(directory, report=False)
    return directory


@pytest.fixture(scope="module")
def stored_fit(tmp_path_factory):
    return save_fit_with_stored_rules(tmp_path_factory.mktemp("fit"))


@pytest.fixture
def replicate_priors(monkeypatch):
    """A list that receives the priors of each replicate that a study fits."""
    priors = []

    def record_priors(prepared_model, *arguments):
        priors.append(prepared_model.priors)
        return fit_replicate(prepared_model, *arguments)

    for module in calibration, power:
        monkeypatch.setattr(module, "fit_replicate", record_priors)
    return priors


def run_power(model, **keys):
    longwise.power(model, contrast="x", subjects=20, **keys, **RUN_OPTIONS)


def list_coefficient_sds(priors):
    return sorted(prior.distribution.sd for prior in priors.coefficients)


def test_power_uses_rules_of_stored_model(stored_fit, replicate_priors):
    run_power(stored_fit)
    assert [list_coefficient_sds(priors) for priors in replicate_priors] == [[0.75, 1.25]] * 2


def test_power_uses_rules_of_stored_model_when_another_fit_supplies_values(stored_fit, replicate_priors):
    run_power(stored_fit, fit=run_short_fit("y ~ x + t", simulate_growth_data()))
    assert [priors.rules for priors in replicate_priors] == [STORED_RULES] * 2


@pytest.mark.parametrize(
    ("formula", "expected"), [("y ~ x", STORED_RULES), ("y ~ 0 + x", DEFAULT_PRIOR_RULES)]
)
def test_power_uses_rules_of_plan_fit_only_for_same_formula(stored_fit, replicate_priors, formula, expected):
    run_power(formula, fit=stored_fit)
    assert [priors.rules for priors in replicate_priors] == [expected] * 2


def test_calibration_uses_rules_of_stored_model(tmp_path, replicate_priors):
    stated_priors = {"coefficients": "normal(sd=1)", "residual.sd": "half_normal(sd=1)"}
    longwise.calibrate(save_fit_with_stored_rules(tmp_path, priors=stated_priors), **RUN_OPTIONS)
    assert [priors.rules for priors in replicate_priors] == [STORED_RULES] * 2
