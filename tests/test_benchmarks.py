"""Smoke tests of the benchmarks. No timing is asserted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import cases, diaries, events, gaussian, inputs, likelihood, release
from benchmarks.calls import Call
from benchmarks.file_writers import WRITERS
from benchmarks.jobs import JOBS
from benchmarks.measure import ROOT, make_fit_call, measure_process, measure_python_calls
from benchmarks.options import Options
from benchmarks.peers import trial_data
from longwise.api.fitting import load_and_prepare_model
from longwise.families import FAMILIES
from longwise.model.parameters import list_parameters
from longwise.simulation.values import format_parameter_label

_CASE_FACTORIES = cases.FAMILIES | cases.STRUCTURES | cases.RESIDUALS | cases.TERMS | cases.EVENTS


def run_benchmarks(*arguments):
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--tiny", *arguments], capture_output=True, text=True, cwd=ROOT
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_each_family_has_case():
    assert FAMILIES.keys() <= cases.FAMILIES.keys()


@pytest.mark.parametrize("make_case", _CASE_FACTORIES.values(), ids=_CASE_FACTORIES)
def test_case_has_valid_input(make_case, tmp_path):
    assert load_and_prepare_model(inputs.write_case(tmp_path, *make_case(30, 1))).design.coefficients


@pytest.mark.parametrize("file_name", WRITERS)
def test_written_file_has_original_outcome(file_name, tmp_path):
    data = inputs.simulate_panel(10, 1)
    WRITERS[file_name](data, str(tmp_path / file_name))
    (response,) = load_and_prepare_model("y ~ arm + (1 | id)", tmp_path / file_name).design.responses
    np.testing.assert_allclose(np.sort(response.y), np.sort(data["y"]))


def test_call_converts_to_command_arguments():
    fit_call = Call("fit", ("model.toml",), {"max_draws": 20, "report": False})
    expected = ["fit", "model.toml", "--max-draws=20", "--no-report", "--out", Path("out")]
    assert fit_call.build_command_arguments(Path("out")) == expected
    risk_call = Call("predict_risk", keywords={"horizon": 3}, fit_directory=Path("fit"))
    assert risk_call.build_command_arguments(Path("out")) == ["predict", Path("fit"), "--horizon=3"]


@pytest.mark.parametrize(
    ("only", "exclude", "expected"),
    [([], [], ["ar1", "car1", "us"]), (["car", "us"], [], ["car1", "us"]), (["ar1"], ["car"], ["ar1"])],
)
def test_jobs_are_selected_by_name(only, exclude, expected, tmp_path):
    selected = Options(tmp_path, only, exclude).filter_by_name(dict.fromkeys(["ar1", "car1", "us"]))
    assert [name for name, _ in selected] == expected


def test_worker_process_returns_fit_diagnostics(tmp_path):
    options, path = Options(tmp_path), inputs.write_case(tmp_path, *cases.GAUSSIAN(30, 1))
    (cost,) = measure_python_calls(options, [make_fit_call(options, path, chains=1, draws=20)])
    assert not cost.result.is_converged
    assert 0 < cost.result.bulk_ess < 100


@pytest.mark.parametrize(
    "job",
    [*JOBS.values(), *diaries.JOBS.values(), *events.JOBS.values()],
    ids=[*JOBS, *diaries.JOBS, *events.JOBS],
)
def test_job_labels_match_model_parameters(job):
    prepared_model = load_and_prepare_model(job.model, job.make_data(np.random.default_rng(1)))
    assert sorted(job.parameters) == sorted(
        map(format_parameter_label, list_parameters(prepared_model.design))
    )


@pytest.mark.parametrize("name", gaussian.JOBS)
def test_gaussian_job_has_valid_input(name):
    simulate, _, tiny_size = gaussian.JOBS[name]
    outcomes, data = simulate(np.random.default_rng(1), tiny_size)
    assert len(load_and_prepare_model({"outcome": outcomes}, data).design.responses) == len(outcomes)


@pytest.mark.parametrize("job", likelihood.JOBS.values(), ids=likelihood.JOBS)
def test_likelihood_job_uses_every_row(job):
    data = job.make_data()
    (response,) = load_and_prepare_model(job.model, data).design.responses
    assert len(response.y) == len(data)


def test_pymc_labels_match_trial_parameters(tmp_path):
    prepared_model = load_and_prepare_model(inputs.write_case(tmp_path, *inputs.simulate_trial_case(30, 1)))
    pymc_labels = trial_data.list_labels(trial_data.load_trial(tmp_path).terms)
    assert sorted(pymc_labels) == sorted(map(format_parameter_label, list_parameters(prepared_model.design)))


def test_peak_memory_excludes_parent_process():
    baseline_megabytes, allocating_megabytes = (
        measure_process([sys.executable, "-c", f"b'x' * {size}"]).megabytes for size in (0, 100_000_000)
    )
    assert 90 < allocating_megabytes - baseline_megabytes < 110


def test_comparison_skips_uninstalled_peers(monkeypatch, tmp_path):
    for variable in "LONGWISE_PEERS_PYTHON", "LONGWISE_PEERS_R":
        monkeypatch.setenv(variable, str(tmp_path))
    output = run_benchmarks("everyday", "help", "--only", "cd4")
    assert "JAGS is skipped" in output
    assert "| longwise | 1 |" in output
    assert "at most 0.3" in output


@pytest.mark.slow
def test_all_sections_complete():
    # Each of these jobs is slow even with `--tiny`, or differs from another job only in its input.
    excluded_jobs = "first fit", "largest", "trial's report", "200 coefficients", "power, negative_binomial"
    output = run_benchmarks(
        "features", "targets", "release", "--no-peers", *(f"--exclude={name}" for name in excluded_jobs)
    )
    assert "failed" not in output
    assert f"| {next(iter(release.JOBS))} |" in output
