"""Prior predictive checks, and cross-validated comparison of fits."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from longwise.api.fit import Fit, load
from longwise.api.fitting import ModelLike, load_and_prepare_model
from longwise.api.progress import display_progress
from longwise.errors import ConvergenceWarning, ModelError
from longwise.evaluation.cross_validation.comparison import ModelComparison, compare_fits
from longwise.evaluation.predictive_checks import PredictiveChecks, run_predictive_checks
from longwise.tasks.workers import WorkerOptions

type FitLike = Fit | str | os.PathLike[str]


def prior_checks(
    model: ModelLike,
    data: Any = None,
    *,
    units: Mapping[str, Any] | None = None,
    replicates: int | None = None,
    seed: int = 0,
    **keys: Any,
) -> PredictiveChecks:
    """Compare the data with replicates drawn from the prior predictive distribution.

    Parameters
    ----------
    model : str, path or mapping
        A formula, the path of a model file, or a mapping of that file's keys.
    data : frame or path, optional
        The main table, as a pandas, Polars or Arrow frame or a path. It overrides the model's `data`.
    units : mapping, optional
        A frame or path for each table of units or joined table, by its name. Each overrides that table's
        `data`.
    replicates : int, optional
        The number of replicated data sets. The default is 80 to 400, fewer for larger data.
    seed : int
        The random seed of the replicates.
    **keys
        Top-level keys of the model file, such as `priors`. With a formula, also its outcome's keys, such as
        `family`.
    """
    return run_predictive_checks(
        load_and_prepare_model(model, data, units, **keys), None, None, None, replicates, seed
    )


def compare(
    *fits: FitLike | Mapping[str, FitLike],
    subject: str | Sequence[str] = (),
    folds: int = 10,
    draws: int = 1000,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> ModelComparison:
    """Score fits of the same data by leave-one-subject-out cross-validation, with latent effects integrated
    out.

    Parameters
    ----------
    *fits : Fit, path or mapping
        Fits, directories of stored fits, or a mapping from names to either.
    subject : str or sequence of str
        The id columns of the unit that is left out. The default is the subject role.
    folds : int
        The maximum number of refits of each model, for subjects whose importance sampling fails. 0 disables
        them.
    draws : int
        The number of posterior draws to use from each fit.
    seed : int
        The random seed of the scores and the refits.
    workers : int, optional
        The number of local processes. The default is one for each core.
    scheduler : str, optional
        The address of a Dask scheduler, to run on its cluster instead.
    executor : concurrent.futures.Executor, optional
        An executor to run on instead.
    progress : bool
        Whether to display progress on stderr.

    Returns
    -------
    ModelComparison
        If its scores are not reliable, `reliable` is false and a `ConvergenceWarning` is issued.
    """
    worker_options, fits_by_name = WorkerOptions(workers, scheduler, executor), dict[str, Fit]()
    for number, argument in enumerate(fits, 1):
        default_name = os.fspath(argument) if isinstance(argument, str | os.PathLike) else f"model {number}"
        for name, fit in argument.items() if isinstance(argument, Mapping) else [(default_name, argument)]:
            if name in fits_by_name or not isinstance(fit, Fit | str | os.PathLike):
                raise ModelError(f"{name}: give each fit once, as a fit or as the directory of a stored fit.")
            fits_by_name[name] = fit if isinstance(fit, Fit) else load(fit)
    if not fits_by_name:
        raise ModelError("Give the fits to compare.")
    subject_columns = (subject,) if isinstance(subject, str) else tuple(subject)
    with display_progress(progress) as report_progress:
        result = compare_fits(
            fits_by_name,
            subject_columns,
            folds=folds,
            draws=draws,
            seed=seed,
            workers=worker_options,
            progress=report_progress,
        )
    if not result.reliable:
        warnings.warn(" ".join(result.notices), ConvergenceWarning, stacklevel=2)
    return result
