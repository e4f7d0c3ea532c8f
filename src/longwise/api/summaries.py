"""Summarize a model or a prior before any fit."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from longwise.api.fitting import ModelLike, load_and_prepare_model
from longwise.errors import ModelError
from longwise.evaluation.model_summary import ModelSummary
from longwise.evaluation.prior_summary import PriorSummary, summarize_model_priors, summarize_prior
from longwise.priors.wishart import Wishart

_PRIOR_CALL_PATTERN = re.compile(r"\s*\w+\s*\([^~]*")


def check(
    model: ModelLike, data: Any = None, *, units: Mapping[str, Any] | None = None, **keys: Any
) -> ModelSummary:
    """Read and validate a model and its data as `fit` would, without sampling or compiling.

    Parameters
    ----------
    model : str, path or mapping
        A formula, the path of a model file, or a mapping of that file's keys.
    data : frame or path, optional
        The main table, as a pandas, Polars or Arrow frame or a path. It overrides the model's `data`.
    units : mapping, optional
        A frame or path for each table of units or joined table, by its name. Each overrides that table's
        `data`.
    **keys
        Top-level keys of the model file, such as `priors`. With a formula, also its outcome's keys, such as
        `family`.

    Returns
    -------
    ModelSummary
        Printable, with the sizes, outcomes, covariates, groups, coefficients, priors and notices as
        attributes.
    """
    return ModelSummary(load_and_prepare_model(model, data, units, **keys))


def prior(
    source: Wishart | ModelLike,
    data: Any = None,
    *,
    effects: int | Sequence[str] | None = None,
    on: str | None = None,
    units: Mapping[str, Any] | None = None,
    **keys: Any,
) -> PriorSummary:
    """Summarize the sds and correlations that a prior, or the priors of a model, imply.

    Parameters
    ----------
    source : Wishart, str, path or mapping
        A `Wishart`, the text of a prior, or a model as for `fit`.
    data : frame or path, optional
        For a model, the main table, as for `fit`.
    effects : int or sequence of str, optional
        For a single prior, the number of effects or their names.
    on : {"sd", "variance", "precision"}, optional
        For a scalar prior, the quantity that it is a density on.
    units : mapping, optional
        For a model, the tables of units, as for `fit`.
    **keys
        For a model, keys of the model file, as for `fit`.

    Returns
    -------
    PriorSummary
        Printable, with the quantiles in `table`.
    """
    is_text = (
        isinstance(source, str)
        and _PRIOR_CALL_PATTERN.fullmatch(source)
        and not source.lower().endswith(".toml")
    )
    if not (is_text or isinstance(source, Wishart)):
        if effects is not None or on is not None:
            raise ModelError("'effects' and 'on' are for a prior's text. A model determines both.")
        return summarize_model_priors(load_and_prepare_model(source, data, units, **keys))
    if data is not None or units is not None or keys:
        raise ModelError(
            "Data and a model's keys go with a model. A prior by itself takes 'effects' and 'on'."
        )
    return summarize_prior(source if isinstance(source, Wishart) else str(source), effects, on)
