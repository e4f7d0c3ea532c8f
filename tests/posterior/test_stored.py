"""Every later release must load the fits in stored/ with the same design, priors and densities.

Never regenerate a fixture. When the format changes, add another: `python tests/posterior/test_stored.py
NAME`, with tests/ on PYTHONPATH.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import reference_density
from event_data import make_joint_model, simulate_joint_data
from random_models import STRUCTURES, make_gaussian_outcome, simulate_ragged_survey
from small_studies import run_short_fit

import longwise
from longwise.model.parameters import unflatten_values
from longwise.posterior.summary import LABEL_COLUMNS

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"


def compute_fingerprint(fit):
    """Return densities and properties of the rebuilt design and priors, which change with any column, level
    index or default.
    """
    design, samples = fit.design, fit.samples
    values = unflatten_values(design, samples.values[1, samples.effect_draw_indices[-1]])
    effects = {name: draws[1, -1].astype(float) for name, draws in samples.effects.items()}
    densities = [
        reference_density.compute_log_likelihood(design, values, effects),
        reference_density.compute_effects_log_density(design, values, effects),
        reference_density.compute_log_prior(design, fit.prepared_model.priors, values),
    ]
    facts = {
        "draws": list(samples.values.shape),
        "effects": {name: list(draws.shape) for name, draws in samples.effects.items()},
        "fixed": samples.values[0, 0, ~samples.is_free].tolist(),
        "rows": {name: len(table) for name, table in fit.prepared_model.tables.items()},
        "seed": samples.settings.seed,
        "statistics": list(samples.statistics),
        "priors": fit.priors["distribution"].tolist(),
        "versions": fit.versions,
    }
    return {"densities": densities, "facts": facts}


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURE_DIRECTORY.iterdir()))
def test_stored_fit_matches_recorded_summary_and_densities(name):
    fit, expected = (
        longwise.load(FIXTURE_DIRECTORY / name),
        json.loads((FIXTURE_DIRECTORY / name / "meaning.json").read_text(encoding="utf-8")),
    )
    written = pd.read_csv(FIXTURE_DIRECTORY / name / "summary.csv", dtype=dict.fromkeys(LABEL_COLUMNS, str))
    written[LABEL_COLUMNS] = written[LABEL_COLUMNS].fillna("")
    pd.testing.assert_frame_equal(fit.summary[written.columns], written, check_dtype=False, rtol=1e-9)
    actual = compute_fingerprint(fit)
    assert actual["facts"] == expected["facts"]
    np.testing.assert_allclose(actual["densities"], expected["densities"], rtol=1e-9)
    assert all(response.name in repr(fit) for response in fit.design.responses)


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURE_DIRECTORY.glob("format-1*")))
def test_migrated_fit_is_unchanged_when_saved_again(name, tmp_path):
    migrated = longwise.load(FIXTURE_DIRECTORY / name)
    migrated.save(tmp_path, report=False)
    reloaded = longwise.load(tmp_path)
    assert reloaded.to_datatree().attrs["longwise_format"] == 3
    assert reloaded.design.roles == migrated.design.roles
    assert compute_fingerprint(reloaded) == compute_fingerprint(migrated)


def test_format_1_text_visits_keep_their_coding_and_gain_their_order():
    fit = longwise.load(FIXTURE_DIRECTORY / "format-1-text-visits")
    assert fit.summary["term"][:3].tolist() == ["Intercept", "visit[week 12]", "visit[week 2]"]
    assert fit.design.roles.visit_order == ("pre", "week 2", "week 12")
    assert fit.design.roles.baseline == "pre"


def test_design_checksum_mismatch_is_rejected(tmp_path):
    longwise.load(FIXTURE_DIRECTORY / "format-1-text-visits").save(tmp_path, report=False)
    with h5py.File(tmp_path / "posterior.nc", "r+") as file:
        metadata = json.loads(file.attrs["longwise"])
        metadata["levels"]["visit"] = ["pre", "week 2", "week 12"]
        file.attrs["longwise"] = json.dumps(metadata)
    with pytest.raises(longwise.StoreError, match="design of 'score'"):
        longwise.load(tmp_path)


def fit_joint_model():
    data = simulate_joint_data(np.random.default_rng(1), 30)
    data["arm"] = np.where(data["id"] % 2, "drug", "placebo")
    return run_short_fit(make_joint_model("arm + value(y) + slope(y)"), data, draws=12)


def fit_survey_model():
    visits, tables = simulate_ragged_survey(np.random.default_rng(1), subjects=10)
    visits["arm"] = np.where(visits["id"] % 2, "drug", "placebo")
    trial = STRUCTURES["the trial's shape"]
    description = trial | {
        "outcome": [
            *trial["outcome"][:3],
            make_gaussian_outcome("sqrt(y) ~ arm + ns(x, df=2) + (1 + center(t) | id)"),
        ],
        "reference": {"arm": "placebo"},
        "priors": {"partner.sd": "fixed(value=0.5)", "ar1.innovation": "inverse_wishart(df=7, scale=1)"},
    }
    return run_short_fit(description, visits, units={"partner": tables["partner"]}, draws=12)


def fit_continuous_model():
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(300, 3)), columns=["y", "x", "z"])
    data = data.assign(id=np.arange(300) // 10, arm=np.repeat(["drug", "placebo"], 150))
    data.loc[5, "z"] = np.nan
    return run_short_fit({"outcome": [make_gaussian_outcome("y ~ arm + x + z + (1 | id)")]}, data, draws=12)


def write_fixture(name):
    fit_by_suffix = {"events": fit_joint_model, "continuous": fit_continuous_model}
    fit = fit_by_suffix.get(name.rpartition("-")[2], fit_survey_model)()
    (FIXTURE_DIRECTORY / name).mkdir()
    (FIXTURE_DIRECTORY / name / "meaning.json").write_text(
        json.dumps(compute_fingerprint(fit), indent=1) + "\n", encoding="utf-8"
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        fit.save(temporary_directory, report=False)
        for file in "summary.csv", "posterior.nc":
            shutil.copyfile(Path(temporary_directory) / file, FIXTURE_DIRECTORY / name / file)


if __name__ == "__main__":
    write_fixture(sys.argv[1])
