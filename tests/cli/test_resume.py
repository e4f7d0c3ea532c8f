"""After a kill, an interrupt or a full disk, `--resume` reproduces the uninterrupted run's results."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from small_studies import COUNTS_MODEL, run_short_fit, simulate_growth_data, write_study

import longwise
from longwise.inference.chains import ModelChain

if sys.platform == "win32":
    pytest.skip("needs POSIX signals and limits", allow_module_level=True)

SCRIPT = Path(__file__).parents[1] / "interrupted_fit.py"
OPTIONS = ["--chains", "2", "--draws", "100", "--no-report"]
EXIT_STATUSES = {"kill": -signal.SIGKILL, "ctrl-c": 130, "full disk": 2}


def run_interrupted_fit(model, out, phase, failure):
    arguments = [phase, failure, "fit", model, "--out", out, "--seed", "1", "--threads", "1", *OPTIONS]
    process = subprocess.run(
        [sys.executable, SCRIPT, *arguments], capture_output=True, text=True, timeout=600
    )
    assert process.returncode == EXIT_STATUSES[failure], process.stderr
    assert "Traceback" not in process.stderr
    assert not (out / "summary.csv").exists()
    return process.stderr


@pytest.fixture(scope="module", autouse=True)
def single_draw_batches():
    """Match the batch size of `SCRIPT`, on which the draws depend."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("longwise.inference.hmc.kernel._MAX_BATCH_SIZE", 1)
        yield


def record_steps(monkeypatch):
    """Return a list that gains an entry for each warm-up step and each draw."""
    steps = []
    for name in "run_warm_up_step", "draw_samples":
        method = getattr(ModelChain, name)
        monkeypatch.setattr(
            ModelChain, name, lambda *arguments, method=method: steps.append(1) or method(*arguments)
        )
    return steps


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as monkeypatch:
        steps = record_steps(monkeypatch)
        fit = run_short_fit(write_study(directory), draws=100, out=directory / "out")
    return (directory / "out" / "summary.csv").read_bytes(), dict(fit.samples.effects), len(steps)


@pytest.mark.parametrize(
    ("phase", "failure"),
    [
        *((phase, failure) for phase in ("warm-up", "sampling", "writing") for failure in ("kill", "ctrl-c")),
        ("moving", "kill"),
        ("sampling", "full disk"),
        ("writing", "full disk"),
    ],
)
def test_resumed_run_gives_same_results_in_fewer_steps(
    phase, failure, uninterrupted_run, tmp_path, run_cli, monkeypatch
):
    (summary, effects, total_step_count), model, out = (
        uninterrupted_run,
        write_study(tmp_path),
        tmp_path / "out",
    )
    message = run_interrupted_fit(model, out, phase, failure)
    assert failure == "kill" or "--resume" in message
    steps = record_steps(monkeypatch)
    # The seed comes from the checkpoint, and the thread count may change.
    assert run_cli("fit", model, "--out", out, "--resume", "--threads", 2, *OPTIONS).status == 3
    assert (out / "summary.csv").read_bytes() == summary
    np.testing.assert_equal(longwise.load(out).samples.effects, effects)
    assert len(steps) <= {"warm-up": total_step_count - 80, "sampling": 100}.get(phase, 0)
    assert not [path for path in out.rglob("*") if path.suffix == ".npz" or "partial" in path.name]


@pytest.fixture(scope="module")
def killed_run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("killed")
    run_interrupted_fit(write_study(directory), directory / "out", "sampling", "kill")
    return directory / "out"


@pytest.mark.parametrize(
    ("files", "options", "changed_input"),
    [
        ({"model": COUNTS_MODEL + '[priors]\nid.sd = "half_normal(sd=1)"'}, [], "the model"),
        (
            {"data": simulate_growth_data().assign(count=lambda frame: frame["count"] + (frame.index == 7))},
            [],
            "the data",
        ),
        ({"data": simulate_growth_data().iloc[:-1]}, [], "the data"),
        ({"data": simulate_growth_data().replace("drug", "drugs")}, [], "the data"),
        ({"data": simulate_growth_data().replace("control", "comparison")}, [], "the data"),
        ({"data": simulate_growth_data().replace("s029", "s030")}, [], "the data"),
        ({}, ["--seed", 2], "seed"),
        ({}, ["--chains", 3], "chains"),
        ({}, ["--draws", 101], "draws"),
    ],
)
def test_resume_rejects_changed_input_and_keeps_checkpoint(
    files, options, changed_input, killed_run_directory, uninterrupted_run, tmp_path, run_cli
):
    out = shutil.copytree(killed_run_directory, tmp_path / "out")
    result = run_cli("fit", write_study(tmp_path, **files), "--out", out, "--resume", *OPTIONS, *options)
    assert (result.status, result.out) == (2, "")
    assert changed_input in result.err
    # A column that the model does not use may change.
    run_cli(
        "fit",
        write_study(tmp_path, data=simulate_growth_data().assign(x=0)),
        "--out",
        out,
        "--resume",
        *OPTIONS,
    )
    assert (out / "summary.csv").read_bytes() == uninterrupted_run[0]


def test_unfinished_run_requires_resume_or_overwrite(killed_run_directory, tmp_path, run_cli):
    out, model = shutil.copytree(killed_run_directory, tmp_path / "out"), write_study(tmp_path)
    result = run_cli("fit", model, "--out", out, *OPTIONS)
    assert result.status == 2
    assert "--resume" in result.err
    assert run_cli("fit", model, "--out", out, "--overwrite", "--seed", 5, *OPTIONS).status == 3
    assert longwise.load(out).samples.settings.seed == 5


def test_corrupt_checkpoint_is_rejected(killed_run_directory, tmp_path, run_cli):
    out = shutil.copytree(killed_run_directory, tmp_path / "out")
    (checkpoint,) = out.rglob("run.npz")
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    result = run_cli("fit", write_study(tmp_path), "--out", out, "--resume", *OPTIONS)
    assert result.status == 2
    assert "damaged" in result.err
