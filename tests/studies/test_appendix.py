import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

import longwise
from longwise.inference.settings import Settings
from longwise.model.parameters import unflatten_values
from longwise.studies import appendix
from longwise.studies.appendix import TRUE_MEAN, AppendixStudy

STUDY = AppendixStudy(12, 2, Settings(seed=1))


def test_simulated_data_have_published_moments():
    subjects, units = appendix.simulate_dataset(100_000, np.random.default_rng(0))
    assert pytest.approx(15.64, abs=0.005) == TRUE_MEAN
    assert subjects["partners"].min() == 1
    for column, mean in ("partners", appendix.MEAN_PARTNERS), ("total", appendix.MEAN_PARTNERS * TRUE_MEAN):
        assert subjects[column].mean() == pytest.approx(mean, abs=4 * subjects[column].sem())
    assert units["acts"].sum() == subjects["total"].sum()


def test_three_analyses_use_same_dataset():
    full, partial, totals = (STUDY.prepare_replicate(0, analysis).design for analysis in appendix.ANALYSES)
    counts = totals.responses[0].y
    partners = np.bincount(full.records["partner"].row)
    assert len(counts) == 12
    assert full.responses[0].y.sum() == counts.sum()
    assert np.nansum(partial.responses[0].y) + partial.remainders.sum() == counts.sum()
    assert np.isfinite(partial.responses[0].y).sum() == np.minimum(partners, 5).sum()
    assert appendix.compute_mean_acts(1, unflatten_values(full, np.sqrt([1, 1.5, 2]))) == pytest.approx(
        TRUE_MEAN
    )
    assert appendix.compute_mean_acts(3, unflatten_values(totals, np.array([0, 2.0]))) == pytest.approx(
        np.exp(2) / 10.000454
    )


def test_prior_means_equal_true_variances():
    for group, mean in ("subject", 1.5), ("partner", 2):
        (prior,) = STUDY.prepare_replicate(0, 1).priors.groups[group].blocks[0].sds
        assert prior.power == 2
        assert prior.distribution.scale / (prior.distribution.shape - 1) == pytest.approx(mean)


def test_summary_counts_unconverged_and_failed_fits():
    def make_record(median, lower, upper, converged=True):
        return {"median": median, "mean": median + 1, "lower": lower, "upper": upper, "converged": converged}

    first, second = make_record(TRUE_MEAN, 10, 20), make_record(TRUE_MEAN + 4, 17, 31, converged=False)
    result = STUDY.summarize_results([first, first, first, second, first, {"error": "Size limit exceeded."}])
    row = result.summary.iloc[0]
    expected = {
        "PMed": TRUE_MEAN + 2,
        "PM": TRUE_MEAN + 3,
        "LCI": 13.5,
        "UCI": 25.5,
        "CP": 50,
        "GCI": 12,
        "MSE": 13,
    }
    expected |= {"MSE_median": 8, "PMed_mcse": 2, "MSE_mcse": 12}
    assert row[list(expected)].to_dict() == pytest.approx(expected)
    assert result.summary[["unconverged", "failed"]].to_numpy().tolist() == [[1, 0], [0, 0], [0, 1]]
    assert not result.sound
    assert all(
        text in repr(result)
        for text in ("1 of 6 fits did NOT converge", "Size limit exceeded.", "PM*", "MSE*")
    )


def test_dask_cluster_reproduces_local_results(run_cli, tmp_path):
    local = longwise.appendix_a(replicates=2, seed=3, chains=1, workers=1, progress=False)
    loopback_options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    scheduler_options = {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, processes=True, **loopback_options, **scheduler_options
    ) as cluster:
        options = "--replicates", 2, "--seed", 3, "--chains", 1, "--scheduler", cluster.scheduler_address
        command_result = run_cli("study", "appendix-a", "--out", tmp_path, *options)
        assert cluster.scheduler.n_tasks == 6 + 1  # six fits, and the task that uploads the data
    assert command_result.status == 0
    remote = pd.read_csv(tmp_path / "replicates.csv", dtype=str).astype(local.replicates.dtypes)
    pd.testing.assert_frame_equal(
        remote.drop(columns="error"), local.replicates.drop(columns="error"), check_exact=True
    )
    assert {path.name for path in tmp_path.glob("[a-z]*")} == {
        "summary.csv",
        "replicates.csv",
        "study.txt",
        "plot.png",
    }
