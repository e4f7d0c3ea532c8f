"""The contents of an output directory, and that no command deletes the files of another."""

import warnings

import pandas as pd
import pytest
from small_studies import run_short_fit, simulate_growth_data, write_study

import longwise
from longwise.api.demo import run_demo
from longwise.errors import StoreError
from longwise.storage.checkpoints import open_run


@pytest.fixture(scope="module")
def fit():
    return run_short_fit("count ~ t + (1 | id)", simulate_growth_data(), family="poisson")


@pytest.fixture
def run_stubbed_demo(fit, tmp_path, monkeypatch):
    monkeypatch.setattr("longwise.api.demo.fit", lambda *_, **__: fit)
    return lambda: run_demo(tmp_path, subjects=30, seed=1, threads=1, report=False, overwrite=True)


def test_new_fit_in_demo_directory_keeps_model_and_tables(run_stubbed_demo, fit, tmp_path):
    run_stubbed_demo()
    initial_names = {path.name for path in tmp_path.iterdir()}
    fit.save(tmp_path, overwrite=True, report=False)
    assert {path.name for path in tmp_path.iterdir()} == initial_names >= {"model.toml", "visits.csv"}


def test_second_demo_backs_up_only_edited_files(run_stubbed_demo, tmp_path):
    run_stubbed_demo()
    (tmp_path / "model.toml").write_text("mine", encoding="utf-8")
    with pytest.warns(UserWarning, match="model-kept-1.toml"):
        run_stubbed_demo()
    assert [path.read_text(encoding="utf-8") for path in tmp_path.glob("*-kept-*")] == ["mine"]


def test_save_warns_with_name_of_renamed_file(fit, tmp_path):
    (tmp_path / "summary.csv").write_text("mine", encoding="utf-8")
    with warnings.catch_warnings(record=True, action="always") as recorded_warnings:
        fit.save(tmp_path, overwrite=True, report=False)
    assert [
        warning.filename for warning in recorded_warnings if "summary-kept-1.csv" in str(warning.message)
    ] == [__file__]


def test_an_interrupted_report_does_not_let_resume_replace_the_fit(fit, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    fit.save(tmp_path / "out", report=False)
    monkeypatch.setattr("longwise.report.document.Report.write", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit.save_report(tmp_path / "out", overwrite=True)
    with pytest.raises(StoreError, match="nothing to resume"):
        run_short_fit(write_study(tmp_path), out=tmp_path / "out", resume=True)


def test_resuming_a_fit_does_not_discard_an_unfinished_study(tmp_path):
    with open_run(tmp_path / "out", "study", overwrite=False, resume=False) as checkpoint:
        checkpoint.append_records({0: {"mean": 1}})
    with pytest.raises(StoreError, match="is not a fit"):
        run_short_fit(write_study(tmp_path), out=tmp_path / "out", resume=True)
    with open_run(tmp_path / "out", "study", overwrite=False, resume=True) as checkpoint:
        assert checkpoint.load_records() == {0: {"mean": 1}}


def test_stored_fit_omits_id_of_removed_participant(tmp_path):
    data = simulate_growth_data().astype(
        {"id": "category", "arm": pd.CategoricalDtype(["none", "drug", "control"])}
    )
    fit = run_short_fit("count ~ arm + (1 | id)", data[data["id"] != "s007"], family="poisson", out=tmp_path)
    assert b"s007" not in (tmp_path / "posterior.nc").read_bytes()
    assert longwise.load(tmp_path).summary.equals(fit.summary)
