"""Fit a model to its data."""

import os
import platform
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from longwise.api.fit import Fit, publish_fit
from longwise.api.progress import display_progress
from longwise.compiled.background import use_background_compiler
from longwise.design import load_tables
from longwise.design.digest import hash_design_data
from longwise.errors import ConvergenceWarning
from longwise.inference.quadrature import refine_quadrature
from longwise.inference.run import CheckpointStore, sample_posterior
from longwise.inference.settings import DEFAULT_MAX_DRAWS, Settings
from longwise.posterior.result import PreparedModel, prepare_model
from longwise.spec import Model, load_model_spec
from longwise.storage.checkpoints import open_run

type ModelLike = Model | str | os.PathLike[str] | Mapping[str, Any]


def load_and_prepare_model(
    model: ModelLike, data: Any = None, units: Mapping[str, Any] | None = None, **keys: Any
) -> PreparedModel:
    model_spec = load_model_spec(model, **keys)
    prepared_model = prepare_model(model_spec, load_tables(model_spec, data, units))
    if model_spec.has_requests:
        from longwise.posterior.estimands import validate_requests

        validate_requests(prepared_model)
    if model_spec.estimand:
        from longwise.posterior.estimands.dropout.requests import prepare_estimands

        return prepare_estimands(prepared_model)
    return prepared_model


def fit(
    model: ModelLike,
    data: Any = None,
    *,
    units: Mapping[str, Any] | None = None,
    seed: int | None = None,
    chains: int = 4,
    draws: int | None = None,
    max_draws: int = DEFAULT_MAX_DRAWS,
    threads: int | None = None,
    method: str = "hmc",
    extra_steps: bool = True,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
    **keys: Any,
) -> Fit:
    """Fit a model, sampling until it has converged.

    Parameters
    ----------
    model : str, path or mapping
        A formula, the path of a model file, or a mapping of that file's keys.
    data : frame or path, optional
        The main table, as a pandas, Polars or Arrow frame or a path. It overrides the model's `data`.
    units : mapping, optional
        A frame or path for each table of units or joined table, by its name. Each overrides that table's
        `data`.
    seed : int, optional
        The random seed. The default is a new one, which is stored with the fit.
    chains : int
        The number of MCMC chains.
    draws : int, optional
        A fixed number of retained draws per chain. By default, sampling continues until convergence.
    max_draws : int
        The maximum number of draws per chain when `draws` is None.
    threads : int, optional
        The maximum number of threads. The default is one for each available core.
    method : {"hmc", "gibbs"}
        The sampler.
    extra_steps : bool
        With "gibbs", whether to add exact steps that improve mixing to those of the published samplers.
    out : path, optional
        The output directory for checkpoints and results. By default nothing is written.
    overwrite : bool
        Whether to replace earlier results in the directory, or to write among other files.
    resume : bool
        Whether to continue the unfinished run in `out`.
    report : bool
        Whether to write report.html, with its tables and figures, to `out`.
    progress : bool
        Whether to display progress on stderr.
    **keys
        Top-level keys of the model file, such as `priors`. With a formula, also its outcome's keys, such as
        `family`.

    Returns
    -------
    Fit
        If it has not converged, `converged` is false and a `ConvergenceWarning` is issued.
    """
    optional_settings: dict[str, Any] = {
        name: value for name, value in (("seed", seed), ("threads", threads)) if value is not None
    }
    settings = Settings(
        chains=chains,
        draws=draws,
        max_draws=max_draws,
        method=method,
        extra_steps=extra_steps,
        **optional_settings,
    )
    with open_run(out, "fit", overwrite=overwrite, resume=resume) as checkpoint, use_background_compiler():
        prepared_model = load_and_prepare_model(model, data, units, **keys)
        if checkpoint:
            settings = replace(settings, seed=checkpoint.resolve_seed(seed, settings.seed))
            options = {name: value for name, value in asdict(settings).items() if name != "threads"}
            checkpoint.set_fingerprint(_fingerprint_inputs(prepared_model), options)
        result = _sample_fit(prepared_model, settings, progress, checkpoint)
        # A refit has no checkpoints, which belong to the first run. The seed makes it reproducible.
        while events := refine_quadrature(result.design, result.samples):
            prepared_model = load_and_prepare_model(model, data, units, **(keys | {"event": events}))
            result = _sample_fit(prepared_model, settings, progress, None)
        if checkpoint:
            publish_fit(result, checkpoint.directory, report=report)
    if not result.converged:
        warnings.warn(result.verdict, ConvergenceWarning, stacklevel=2)
    return result


def _sample_fit(
    prepared_model: PreparedModel,
    settings: Settings,
    show_progress: bool,
    checkpoints: CheckpointStore | None,
) -> Fit:
    with display_progress(show_progress) as progress:
        samples = sample_posterior(
            prepared_model.design,
            prepared_model.priors,
            settings,
            progress=progress,
            checkpoints=checkpoints,
            other_imputations=[imputation.design for imputation in prepared_model.imputations[1:]],
        )
    return Fit(prepared_model, samples, get_software_versions())


_read_version = cache(version)


def get_software_versions() -> dict[str, str]:
    return {name: _read_version(name) for name in ("longwise", "numba", "numpy")} | {
        "python": platform.python_version()
    }


def _fingerprint_inputs(prepared_model: PreparedModel) -> dict[str, Any]:
    """Return the inputs that must equal those of the interrupted run for `resume` to reproduce it."""
    return {
        "the model": prepared_model.model.model_dump_json(exclude_defaults=True),
        "the data": " ".join(
            hash_design_data(imputation.design)
            for imputation in prepared_model.imputations or [prepared_model]
        ),
        "the software's versions": get_software_versions(),
    }
