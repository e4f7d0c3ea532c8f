"""Saving and loading fits, and reading posterior.nc with other libraries."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from arviz_stats.base import array_stats
from random_models import STRUCTURES, simulate_ragged_panel, simulate_ragged_survey
from small_studies import run_short_fit, simulate_growth_data

import longwise
from longwise.posterior.summary import LABEL_COLUMNS

FORMULA = "`poids (kg/m²)` ~ `µg/l` + `bras é` + (1 + `µg/l` | `élève/n°`)"


@pytest.fixture(scope="module")
def fit():
    data = simulate_growth_data().replace({"drug": "β/[b]<i>", "s000": "Zoë/1"}).assign(secret="never-used")
    data = data.rename(columns={"y": "poids (kg/m²)", "x": "µg/l", "arm": "bras é", "id": "élève/n°"})
    return run_short_fit(FORMULA, data, draws=300, priors={"residual.sd": "fixed(value=1.5)"})


@pytest.fixture(scope="module")
def fit_directory(fit, tmp_path_factory):
    parent_directory = tmp_path_factory.mktemp("saved")
    fit.save(parent_directory / "first", report=False)
    return (parent_directory / "first").rename(parent_directory / "déplacé")


def assert_same_fit(first, second):
    pd.testing.assert_frame_equal(first.summary, second.summary, check_exact=True)
    for field in "values", "is_free", "statistics", "retry_count":
        np.testing.assert_equal(getattr(first.samples, field), getattr(second.samples, field))
    np.testing.assert_equal(dict(first.samples.effects), dict(second.samples.effects))
    assert (first.model, first.versions, repr(first)) == (second.model, second.versions, repr(second))
    for response, other_response in zip(first.design.responses, second.design.responses, strict=True):
        np.testing.assert_equal(
            (response.y, response.predictors[0].matrix),
            (other_response.y, other_response.predictors[0].matrix),
        )


def test_moved_fit_with_unicode_names_loads_unchanged(fit, fit_directory):
    for path in fit_directory, str(fit_directory / "posterior.nc"):
        assert_same_fit(fit, longwise.load(path))
    assert np.array_equal(
        longwise.load(fit_directory).samples.effect_draw_indices, fit.samples.effect_draw_indices
    )


@pytest.mark.parametrize("name", ["no groups", "correlated residuals", "car1, gaussian", "two unit tables"])
def test_each_structure_is_unchanged_by_two_round_trips(name, tmp_path):
    rng = np.random.default_rng(1)
    data, units = (
        simulate_ragged_survey(rng) if "units" in STRUCTURES[name] else (simulate_ragged_panel(rng), None)
    )
    first = run_short_fit(STRUCTURES[name], data, units=units, draws=10, out=tmp_path / "a")
    longwise.load(tmp_path / "a").save(tmp_path / "b", report=False)
    assert_same_fit(first, longwise.load(tmp_path / "b"))
    assert (tmp_path / "a" / "summary.csv").read_bytes() == (tmp_path / "b" / "summary.csv").read_bytes()


def test_dates_round_trip(tmp_path):
    data = simulate_growth_data(8).assign(
        day=lambda frame: pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * frame["t"], "D")
    )
    first = run_short_fit("y ~ center(day) + ar1(day | id)", data, time_unit="weeks", draws=10, out=tmp_path)
    assert_same_fit(first, longwise.load(tmp_path))


def test_summary_csv_has_documented_columns_and_exact_values(fit, fit_directory):
    written = pd.read_csv(fit_directory / "summary.csv", keep_default_na=False, dtype=str)
    numeric_columns = ["mean", "sd", "lower", "median", "upper", "mcse", "ess_bulk", "ess_tail", "r_hat"]
    assert list(written) == ["kind", "group", "outcome", "term", "outcome2", "term2", *numeric_columns]
    pd.testing.assert_frame_equal(
        written.assign(**{name: written[name].map(float) for name in numeric_columns}),
        fit.summary,
        check_exact=True,
    )
    assert "residual" not in set(written["group"])
    assert ["coefficient", "", "poids (kg/m²)", "bras é[β/[b]<i>]", "", ""] in written[
        LABEL_COLUMNS
    ].values.tolist()


def test_xarray_and_arviz_stats_read_same_draws(fit, fit_directory):
    with xr.open_datatree(fit_directory / "posterior.nc") as tree:
        draws = tree["posterior"].to_dataset().load()
        assert tree["sample_stats"]["diverging"].dtype == bool
        assert "Zoë/1" in tree["effects_0"]["level"]
    for kind, rows in fit.summary.groupby("kind"):
        np.testing.assert_allclose(draws[kind].mean(["chain", "draw"]), rows["mean"], rtol=1e-9)
        r_hat = array_stats.rhat(draws[kind].to_numpy(), chain_axis=0, draw_axis=1)
        np.testing.assert_allclose(r_hat, rows["r_hat"], rtol=1e-9)


def test_file_equals_to_datatree_result(fit, fit_directory):
    xr.testing.assert_identical(xr.load_datatree(fit_directory / "posterior.nc"), fit.to_datatree())


def test_unused_columns_are_not_stored(fit_directory):
    content = (fit_directory / "posterior.nc").read_bytes()
    assert b"control" in content
    assert b"secret" not in content
    assert b"never-used" not in content


def test_user_names_are_escaped_in_repr(fit):
    assert "bras é[β/[b]<i>]" in repr(fit)
    assert "[b]&lt;i&gt;" in fit._repr_html_()
    assert "<i>" not in fit._repr_html_()


def test_save_requires_overwrite_for_existing_fit(fit, fit_directory):
    with pytest.raises(longwise.StoreError, match="earlier fit"):
        fit.save(fit_directory)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:9000])


def set_future_format(path):
    with h5py.File(path, "r+") as file:
        file.attrs["longwise_format"] = 999


def delete_table_group(path):
    with h5py.File(path, "r+") as file:
        del file["table_0"]


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (lambda path: path.unlink(), "no stored fit"),
        (lambda path: path.write_text("kind,group", encoding="utf-8"), "damaged"),
        (lambda path: xr.Dataset({"x": 1}).to_netcdf(path, engine="h5netcdf"), "not written by longwise"),
        (truncate_file, "damaged"),
        (delete_table_group, "damaged"),
        (set_future_format, "Upgrade"),
    ],
)
def test_unreadable_file_raises_store_error(corrupt_file, expected_message, fit_directory, tmp_path):
    corrupt_file(shutil.copyfile(fit_directory / "posterior.nc", tmp_path / "posterior.nc"))
    with pytest.raises(longwise.StoreError, match=expected_message):
        longwise.load(tmp_path)
