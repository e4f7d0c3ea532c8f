"""The exit statuses and output files of `longwise fit`."""

import pandas as pd
import pytest
from file_modes import list_shared_paths
from small_studies import COUNTS_MODEL, simulate_growth_data, write_study

import longwise
from longwise.inference.chains import ModelChain
from longwise.storage.output_directory import lock_output_directory

SHORT_RUN = ["--chains", 2, "--draws", 20, "--no-report"]


def test_default_fit_converges_independently_of_thread_count(run_cli, tmp_path):
    model = write_study(tmp_path)
    for threads in 1, 3:
        out = tmp_path / str(threads)
        result = run_cli("fit", model, "--out", out, "--seed", 7, "--threads", threads, "--no-report")
        assert result.status == 0
        assert all(text in result.out for text in ("arm[drug]", "(default)", "Converged: 4 chains"))
    assert (tmp_path / "1" / "summary.csv").read_bytes() == (out / "summary.csv").read_bytes()
    summary = pd.read_csv(out / "summary.csv")
    assert summary["r_hat"].max() <= 1.01
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
    assert not list_shared_paths([out, *out.iterdir()])


def test_unseeded_runs_differ_and_stored_seed_reproduces_run(run_cli, tmp_path):
    model = write_study(tmp_path)
    for name in "ab":
        run_cli("fit", model, "--out", tmp_path / name, *SHORT_RUN)
    seed = longwise.load(tmp_path / "a").samples.settings.seed
    run_cli("fit", model, "--out", tmp_path / "c", "--seed", seed, *SHORT_RUN)
    first_summary, second_summary, repeated_summary = (
        (tmp_path / name / "summary.csv").read_bytes() for name in "abc"
    )
    assert first_summary == repeated_summary != second_summary


@pytest.mark.parametrize(
    ("option", "advice"), [("--draws", "leaving out --draws"), ("--max-draws", "higher")]
)
def test_too_few_draws_write_results_with_status_3(option, advice, run_cli, tmp_path):
    result = run_cli("fit", write_study(tmp_path), "--out", tmp_path / "out", option, 20, "--no-report")
    assert result.status == 3
    assert advice in " ".join(result.out.split())
    assert "NOT converged" in result.err
    assert not longwise.load(tmp_path / "out").converged


def test_persistent_divergences_give_status_3(run_cli, tmp_path, monkeypatch):
    original_draw_samples, step_sizes = ModelChain.draw_samples, []

    def draw_with_divergences(self, max_count):
        values, statistics = original_draw_samples(self, max_count)
        step_sizes.append(statistics[:, self.statistic_names.index("step_size")].mean())
        statistics[0, 0] = True
        return values, statistics

    monkeypatch.setattr(ModelChain, "draw_samples", draw_with_divergences)
    model = write_study(tmp_path, COUNTS_MODEL.replace("+ (1 | id)", ""))
    result = run_cli("fit", model, "--out", tmp_path / "out", "--seed", 1, "--chains", 1, "--no-report")
    assert result.status == 3
    assert "diverged, even after 3 retries" in " ".join(result.out.split())
    assert step_sizes[-1] < step_sizes[0] / 2
    assert not longwise.load(tmp_path / "out").converged


def test_unconverged_fit_warns_in_python(tmp_path):
    with pytest.warns(longwise.ConvergenceWarning, match="NOT CONVERGED"):
        assert not longwise.fit(write_study(tmp_path), draws=10, progress=False).converged


FIXED_PRIORS = '[priors]\ncoefficients = "fixed(value=0)"\nid.sd = "fixed(value=1)"'
BAD_FILES = [
    ({"model": "data = "}, "not valid TOML"),
    ({"model": COUNTS_MODEL + "famly = 1"}, "famly"),
    ({"model": COUNTS_MODEL.replace("visits", "visit")}, "Did you mean 'visits.csv'"),
    ({"model": COUNTS_MODEL.replace("arm", "arms")}, "Did you mean 'arm'"),
    ({"model": COUNTS_MODEL.replace("| id)", "| id")}, "formula"),
    ({"model": COUNTS_MODEL + '[priors]\nid.sd = "normal(0, 1)"'}, "id.sd"),
    ({"model": COUNTS_MODEL + FIXED_PRIORS}, "nothing to estimate"),
    (
        {
            "data": simulate_growth_data().assign(
                count=lambda frame: frame["count"].mask(frame.index == 3, -1)
            )
        },
        "row 5",
    ),
    ({"data": simulate_growth_data().iloc[:0]}, "no rows"),
]


@pytest.mark.parametrize(("files", "message"), BAD_FILES)
def test_invalid_input_gives_same_error_everywhere_and_writes_nothing(files, message, run_cli, tmp_path):
    model = write_study(tmp_path, **files)
    result = run_cli("fit", model, "--out", tmp_path / "new" / "out")
    assert (result.status, result.out, result.err.count("Error:")) == (2, "", 1)
    assert message in result.err
    assert not (tmp_path / "new").exists()
    assert run_cli("check", model) == result
    with pytest.raises(longwise.LongwiseError) as error_info:
        longwise.fit(model)
    assert result.err == f"Error: {error_info.value}\n"


@pytest.mark.parametrize(
    "options",
    [
        ["--chains", 0],
        ["--draws", -5],
        ["--draws", "many"],
        ["--seed", -1],
        ["--threads", 0],
        ["--method", "x"],
    ],
)
def test_invalid_option_gives_status_2(options, run_cli, tmp_path):
    result = run_cli("fit", write_study(tmp_path), "--out", tmp_path / "out", *options)
    assert result.status == 2
    assert options[0].strip("-") in result.err
    assert not (tmp_path / "out").exists()


def test_unlogged_exposure_gives_error_or_unconverged_status(run_cli, tmp_path):
    model = write_study(
        tmp_path,
        COUNTS_MODEL.replace("arm", "offset(days)"),
        simulate_growth_data().assign(days=[9, 400] * 60),
    )
    result = run_cli("fit", model, "--out", tmp_path / "out", "--seed", 1, *SHORT_RUN)
    assert result.status == 3 or (result.status == 2 and "offset" in result.err)


@pytest.mark.parametrize(
    ("out", "message"), [("model.toml/a/b", "model.toml is a file"), ("x" * 300, "cannot be written")]
)
def test_unwritable_directory_error_does_not_suggest_resume(run_cli, tmp_path, out, message):
    result = run_cli("fit", write_study(tmp_path), "--out", tmp_path / out, *SHORT_RUN)
    assert result.status == 2
    assert message in result.err
    assert "--resume" not in result.err


def test_nonempty_directory_is_unchanged_without_overwrite(run_cli, tmp_path):
    model, out = write_study(tmp_path), tmp_path / "out"
    assert run_cli("fit", model, "--out", tmp_path, *SHORT_RUN).status == 2
    run_cli("fit", model, "--out", out, *SHORT_RUN)
    original_summary = (out / "summary.csv").read_bytes()
    assert run_cli("fit", model, "--out", out, *SHORT_RUN).status == 2
    assert run_cli("fit", model, "--out", out, "--resume", *SHORT_RUN).status == 2
    assert run_cli("fit", tmp_path / "absent.toml", "--out", out, "--overwrite").status == 2
    assert (out / "summary.csv").read_bytes() == original_summary
    assert run_cli("fit", model, "--out", out, "--overwrite", *SHORT_RUN).status == 3
    assert (out / "summary.csv").read_bytes() != original_summary


def test_locked_directory_rejects_second_run(run_cli, tmp_path):
    with lock_output_directory(tmp_path / "out"):
        result = run_cli("fit", write_study(tmp_path), "--out", tmp_path / "out", "--overwrite")
    assert result.status == 2
    assert "in use" in result.err
