import numpy as np
import pytest

from longwise.design.build import build_design, load_tables
from longwise.design.priors.resolution import resolve_priors
from longwise.examples.trial import simulate_trial
from longwise.model.parameters import list_parameters
from longwise.spec import read_model


@pytest.fixture(scope="module")
def trial():
    return simulate_trial()


def test_baseline_counts_match_table_2(trial):
    baseline = trial.files["visits.csv"].query("visit == 0")
    assert baseline["arm"].value_counts().to_dict() == {"control": 469, "treatment": 467}
    assert baseline["gender"].value_counts().to_dict() == {"Male": 740, "Female": 196}
    assert sorted(baseline["education"].value_counts()) == [167, 185, 225, 359]
    assert abs(baseline["age"].mean() - 39.84) < 4 * 7.42 / np.sqrt(936)


@pytest.mark.parametrize(("subjects", "visits", "listed"), [(936, 6, 5), (300, 8, 2)])
def test_files_define_model_with_true_value_for_every_parameter(tmp_path, subjects, visits, listed):
    trial = simulate_trial(subjects, visits, listed)
    (tmp_path / "model.toml").write_text(trial.model_text, encoding="utf-8")
    for name, table in trial.files.items():
        table.to_csv(tmp_path / name, index=False)
    model = read_model(tmp_path / "model.toml")
    design = build_design(model, load_tables(model))
    assert list_parameters(design) == list(trial.truth.iloc[:, :6].itertuples(index=False))
    assert design.constraint_count == 2 * subjects
    assert trial.files["partners.csv"]["partner"].max() == listed
    assert not any(note.default for note in resolve_priors(design, model.flatten_priors()).notes)


def test_latent_processes_have_published_covariance(trial):
    states = trial.simulation.effects["ar1"].query("visit == 0")
    products = states["protected[pos] Intercept"] * states["protected[neg] Intercept"]
    assert abs(products.mean() - 2.08) < 4 * products.sem()


def test_minimum_trial_size_is_simulated():
    assert simulate_trial(10, 2, seed=1).files["visits.csv"]["subject"].nunique() == 10
