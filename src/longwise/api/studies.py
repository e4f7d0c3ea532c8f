"""Run power, calibration and Appendix A studies, and write their output directories."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from longwise import limits
from longwise.api.fit import Fit, load
from longwise.api.fitting import ModelLike, get_software_versions
from longwise.api.progress import display_progress
from longwise.errors import ConvergenceWarning, ModelError
from longwise.inference.settings import DEFAULT_MAX_DRAWS, Settings
from longwise.spec import Model, load_model_spec
from longwise.spec.loading import read_toml
from longwise.storage.checkpoints import open_run
from longwise.studies.appendix import AppendixStudy
from longwise.studies.calibration import CalibrationStudy
from longwise.studies.plan import (
    CalibrationPlan,
    PowerPlan,
    StudyPlan,
    resolve_plan_paths,
    validate_plan,
)
from longwise.studies.power import PowerStudy
from longwise.studies.study import SimulationStudy, StudyResult, write_study_files
from longwise.studies.trial import build_trial_simulator
from longwise.tasks.runner import run_tasks
from longwise.tasks.workers import WorkerOptions

type PathLike = str | os.PathLike[str]


def appendix_a(subjects: int = 12, replicates: int = 600, **options: Any) -> StudyResult:
    """Run the simulation study of Table 1 of Zhu & Weiss (2013), with three analyses of each data set.

    Parameters
    ----------
    subjects : int
        The number of subjects in each data set.
    replicates : int
        The number of data sets.
    **options
        The options `seed`, `chains`, `max_draws`, `workers`, `scheduler`, `executor`, `out`, `overwrite`,
        `resume` and `progress`, as documented for `power`.
    """
    subjects = limits.validate_integer("subjects", subjects, 2, limits.MAX_STUDY_SUBJECTS)
    replicates = limits.validate_integer("replicates", replicates, 2, limits.MAX_REPLICATES)
    return run_study(lambda settings: AppendixStudy(subjects, replicates, settings), **options)


def calibrate(model: ModelLike | Fit, plan: PathLike | None = None, **keys: Any) -> StudyResult:
    """Run simulation-based calibration of a model whose priors are stated and proper.

    Parameters
    ----------
    model : str, path, mapping or Fit
        A model as for `fit`, an earlier fit, or its directory.
    plan : path, optional
        A plan file.
    **keys
        Keys of the plan, such as `replicates` and `rows`, which override those of the file. Also the options
        `seed`, `chains`, `max_draws`, `workers`, `scheduler`, `executor`, `out`, `overwrite`, `resume` and
        `progress`, as documented for `power`.
    """
    options, study_plan = _split_options_and_plan(CalibrationPlan, plan, keys)
    model_spec, model_fit = _load_model_or_fit(model)
    trial = build_trial_simulator(model_spec, study_plan, model_fit)
    return run_study(partial(CalibrationStudy, trial, study_plan), **options)


def power(model: ModelLike | Fit, plan: PathLike | None = None, **keys: Any) -> StudyResult:
    """Estimate, for each trial size, the probability of success: by default, that an interval excludes no effect.

    Parameters
    ----------
    model : str, path, mapping or Fit
        A model as for `fit`, an earlier fit, or its directory. An earlier fit supplies the default parameter
        values and the subjects to resample.
    plan : path, optional
        A plan file.
    **keys
        Keys of the plan, such as `contrast`, `subjects`, `values`, `success`, `interim` and `dropout`, which
        override those of the file. Also the options below.
    seed : int, optional
        The random seed, which determines the result whatever the workers. The default is a new one.
    chains : int
        The number of MCMC chains of each fit.
    max_draws : int
        The maximum number of draws per chain. A fit that needs more counts as unconverged.
    workers : int, optional
        The number of local processes. The default is one for each core.
    scheduler : str, optional
        The address of a Dask scheduler, to run on its cluster instead.
    executor : concurrent.futures.Executor, optional
        An executor to run on instead.
    out : path, optional
        The output directory for finished fits and results. By default nothing is written.
    overwrite : bool
        Whether to replace earlier results in the directory, or to write among other files.
    resume : bool
        Whether to continue from the finished fits in `out`.
    progress : bool
        Whether to display progress on stderr.

    Returns
    -------
    StudyResult
        If a fit failed or did not converge, `sound` is false and a `ConvergenceWarning` is issued.
    """
    options, study_plan = _split_options_and_plan(PowerPlan, plan, keys)
    model_spec, model_fit = _load_model_or_fit(model)
    if not isinstance(study_plan.fit, Fit | Path | None):
        raise ModelError("fit must be an earlier fit, or its directory.")
    values_fit = load(study_plan.fit) if isinstance(study_plan.fit, Path) else study_plan.fit
    trial = build_trial_simulator(model_spec, study_plan, model_fit, values_fit)
    return run_study(partial(PowerStudy, trial, study_plan, values_fit or model_fit), **options)


def _split_options_and_plan[PlanType: StudyPlan](
    plan_type: type[PlanType], path: PathLike | None, keys: dict[str, Any]
) -> tuple[dict[str, Any], PlanType]:
    """Return the options of `run_study`, and the plan. `keys` override the keys of the plan file at `path`."""
    options = {name: keys.pop(name) for name in run_study.__kwdefaults__ or () if name in keys}
    if path is None:
        return options, validate_plan(plan_type, resolve_plan_paths(keys, Path()), "the plan")
    file_keys = resolve_plan_paths(read_toml(Path(path), "plan file"), Path(path).parent)
    return options, validate_plan(plan_type, file_keys | resolve_plan_paths(keys, Path()), Path(path).name)


def _load_model_or_fit(model: ModelLike | Fit) -> tuple[Model, Fit | None]:
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):  # noqa: PTH112 - Path raises on a long formula
        model = load(model)
    return (model.model, model) if isinstance(model, Fit) else (load_model_spec(model), None)


def run_study(
    make_study: Callable[[Settings], SimulationStudy],
    *,
    seed: int | None = None,
    chains: int = 4,
    max_draws: int = DEFAULT_MAX_DRAWS,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = True,
) -> StudyResult:
    """Run the study that `make_study` builds. `power` documents the options."""
    worker_options, settings = (
        WorkerOptions(workers, scheduler, executor),
        Settings(chains=chains, max_draws=max_draws),
    )
    settings = settings if seed is None else replace(settings, seed=seed)
    with open_run(out, "study", overwrite=overwrite, resume=resume) as checkpoint:
        if checkpoint:
            settings = replace(settings, seed=checkpoint.resolve_seed(seed, settings.seed))
        study = make_study(settings)
        if checkpoint:
            options = {name: getattr(settings, name) for name in ("seed", "chains", "max_draws")}
            checkpoint.set_fingerprint(
                study.fingerprint | {"the software's versions": get_software_versions()}, options
            )
        with display_progress(progress) as report_progress:
            records = run_tasks(
                study,
                study.fit_count,
                worker_options,
                prepare=study.prepare_run,
                checkpoint=checkpoint,
                progress=report_progress,
            )
        result = study.summarize_results(records)
        if checkpoint:
            with checkpoint.directory.publish_results() as staging_directory:
                write_study_files(result, staging_directory)
    if not result.sound:
        warnings.warn(result.verdict, ConvergenceWarning, stacklevel=3)
    return result
