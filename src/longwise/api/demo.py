"""Simulate the example trial, write its model file and tables, and fit it from those files."""

from pathlib import Path

import pandas as pd

from longwise.api.fit import Fit, publish_fit
from longwise.api.fitting import fit
from longwise.examples.trial import simulate_trial
from longwise.inference.settings import Settings
from longwise.posterior.summary import LABEL_COLUMNS
from longwise.storage.csv_export import write_csv
from longwise.storage.output_directory import lock_output_directory


def run_demo(
    out: Path, *, subjects: int, seed: int, threads: int | None, report: bool, overwrite: bool
) -> tuple[Fit, pd.DataFrame]:
    """Return the fit, and its summary with a `truth` column."""
    trial = simulate_trial(subjects, seed=Settings(seed=seed).seed)
    truth = trial.truth.rename(columns={"value": "truth"})
    with lock_output_directory(out, overwrite=overwrite) as output_directory:
        # Users edit these files and refit in place. With owned=False a later fit does not delete them.
        with output_directory.publish_results(amend=True, owned=False) as staging_directory:
            (staging_directory / "model.toml").write_text(trial.model_text, encoding="utf-8")
            for name, table in (trial.files | {"truth.csv": truth}).items():
                write_csv(table, staging_directory / name)
        result = fit(out / "model.toml", seed=seed, threads=threads)
        publish_fit(result, output_directory, report=report)
    return result, result.summary.merge(truth, on=LABEL_COLUMNS)
