"""Stores a posterior, its model and its data in one ArviZ-compatible netCDF file. See docs/results.md for the format."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import h5netcdf
import h5py
import numpy as np
import pandas as pd

from longwise.arrays import FloatArray, NamedArrays
from longwise.design.stacked import list_stack_columns
from longwise.errors import StoreError
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.model.structure import Group, Parameter, join_labels
from longwise.posterior.metadata import (
    FORMAT_VERSION,
    build_metadata,
    migrate_metadata,
    restore_prepared_model,
)
from longwise.posterior.result import Posterior, PreparedModel
from longwise.posterior.summary import LABEL_COLUMNS, format_effect_name, format_short_name
from longwise.tables import Table

if TYPE_CHECKING:  # Writing avoids xarray, whose import would be a quarter of a small fit's time.
    import xarray as xr

_DRAW_DIMENSIONS = ("chain", "draw")
_STATISTIC_TYPES = {"diverging": bool, "n_steps": int}


class _NetcdfGroup(NamedTuple):
    arrays: NamedArrays
    attributes: Mapping[str, Any] = {}


def build_netcdf_groups(posterior: Posterior) -> dict[str, _NetcdfGroup]:
    prepared_model, samples = posterior.prepared_model, posterior.samples
    chain_count, draw_count, _ = samples.values.shape
    coordinates = _build_coordinates(chain=np.arange(chain_count), draw=np.arange(draw_count))
    statistics: NamedArrays = {
        name: (_DRAW_DIMENSIONS, values.astype(_STATISTIC_TYPES.get(name, float)))
        for name, values in samples.statistics.items()
    }
    netcdf_groups = {
        "/": _NetcdfGroup(
            {}, {"longwise_format": FORMAT_VERSION, "longwise": json.dumps(build_metadata(posterior))}
        ),
        "posterior": _NetcdfGroup(coordinates | _build_posterior_variables(posterior)),
        "sample_stats": _NetcdfGroup(coordinates | statistics),
        "parameters": _NetcdfGroup(_build_parameter_variables(posterior)),
    }
    for i, (name, effects) in enumerate(samples.effects.items()):
        arrays = (
            coordinates
            | _build_coordinates(draw=samples.effect_draw_indices)
            | _build_effect_variables(prepared_model.design.groups[name], effects)
        )
        netcdf_groups[f"effects_{i}"] = _NetcdfGroup(arrays, {"group": name})
    if samples.imputed is not None:
        netcdf_groups["imputed"] = _NetcdfGroup(
            coordinates | _build_imputed_variables(posterior, samples.imputed)
        )
    for i, (name, table) in enumerate((prepared_model.stacked_tables or prepared_model.tables).items()):
        columns = prepared_model.design.used_columns[name]
        stack_columns = list_stack_columns(prepared_model.model, table) if prepared_model.imputations else []
        netcdf_groups[f"table_{i}"] = _NetcdfGroup(table.to_arrays([*columns, *stack_columns]))
    return netcdf_groups


def _build_coordinates(**coordinates: np.ndarray) -> NamedArrays:
    return {name: ((name,), labels) for name, labels in coordinates.items()}


def _build_posterior_variables(posterior: Posterior) -> NamedArrays:
    """Build one variable for each kind of parameter. Names are coordinates, since variable names cannot hold
    "/".
    """
    values, variables = posterior.samples.values[..., posterior.samples.is_free], dict[str, Any]()
    for kind, indices in pd.DataFrame(posterior.parameters).groupby("kind", sort=False).indices.items():
        names = {
            f"{kind}_name": np.array([format_short_name(posterior.parameters[i]) for i in indices], object)
        }
        variables |= _build_coordinates(**names) | {kind: ((*_DRAW_DIMENSIONS, *names), values[..., indices])}
    return variables


def _build_parameter_variables(posterior: Posterior) -> NamedArrays:
    """Build the summary's label columns. The free parameters of each kind have the order of that kind's variable."""
    labels, samples = np.array(list_parameters(posterior.design), object), posterior.samples
    columns = dict(zip(LABEL_COLUMNS, labels.T, strict=True))
    columns["fixed_at"] = np.where(samples.is_free, np.nan, samples.values[0, 0])
    return {name: (("parameter",), column) for name, column in columns.items()}


def _build_effect_variables(group: Group, draws: np.ndarray) -> NamedArrays:
    names = np.array([format_effect_name(*effect) for effect in group.effects], object)
    coordinates = _build_coordinates(level=_format_level_names(group), effect=names)
    return coordinates | {"value": ((*_DRAW_DIMENSIONS, *coordinates), draws)}


def _build_imputed_variables(posterior: Posterior, draws: FloatArray) -> NamedArrays:
    """Label each missing value under `mi()` by its covariate and its first row, counted from 1."""
    labels = []
    for covariate in posterior.design.imputed_covariates:
        indices, first_rows = np.unique(covariate.value_index, return_index=True)
        labels += [f"{covariate.name}, row {row + 1}" for row in first_rows[indices >= 0]]
    coordinates = _build_coordinates(cell=np.array(labels, object))
    return coordinates | {"value": ((*_DRAW_DIMENSIONS, *coordinates), draws)}


def _format_level_names(group: Group) -> np.ndarray:
    return join_labels(group.labels).to_numpy(object)


def _has_same_levels(group: Group, stored_levels: np.ndarray) -> bool:
    """Compare `stored_levels` with those of `group`. Version 0.1.0 under pandas 2 wrote an unlisted unit's id as 'nan'."""
    return list(stored_levels) in (
        list(_format_level_names(group)),
        list(join_labels(group.labels.fillna("nan"))),
    )


def to_datatree(posterior: Posterior) -> xr.DataTree:
    import xarray as xr

    netcdf_groups = build_netcdf_groups(posterior).items()
    return xr.DataTree.from_dict(
        {name: xr.Dataset(group.arrays, attrs=group.attributes) for name, group in netcdf_groups}
    )


def write_posterior(posterior: Posterior, path: Path) -> None:
    # HDF5 crashes the process after a failed write, as on a full disk, so it writes to a memory buffer.
    content = io.BytesIO()
    with h5netcdf.File(content, "w") as file:
        for name, group in build_netcdf_groups(posterior).items():
            _write_group(file if name == "/" else file.create_group(name), group)
    path.write_bytes(content.getbuffer())


def _write_group(group: h5netcdf.Group, content: _NetcdfGroup) -> None:
    group.attrs.update(content.attributes)
    group.dimensions = {
        dimension: size
        for dimensions, array in content.arrays.values()
        for dimension, size in zip(dimensions, array.shape, strict=True)
    }
    for name, (dimensions, array) in content.arrays.items():
        dtype = {"O": h5py.string_dtype(), "b": np.int8}.get(array.dtype.kind, array.dtype)
        variable = group.create_variable(name, dimensions, dtype, data=array.astype(dtype, copy=False))
        if array.dtype == bool:  # netCDF has no Boolean type, and xarray uses this attribute to mark one.
            variable.attrs["dtype"] = "bool"


def read_posterior(path: Path) -> tuple[PreparedModel, Samples, dict[str, str]]:
    import xarray as xr

    try:
        with xr.open_datatree(path, engine="h5netcdf") as tree:
            return restore_posterior(tree, str(path))
    except FileNotFoundError:
        raise StoreError(f"There is no stored fit at {path}.") from None
    except (OSError, KeyError, ValueError) as error:
        raise StoreError(f"{path} is damaged or is not a stored fit: {error}") from None


def restore_posterior(tree: xr.DataTree, source: str) -> tuple[PreparedModel, Samples, dict[str, str]]:
    """Rebuild a posterior from the groups of a stored fit. `source` names that fit in error messages."""
    version = tree.attrs.get("longwise_format")
    if version is None:
        raise StoreError(f"{source} was not written by longwise.")
    if version > FORMAT_VERSION:
        raise StoreError(f"{source} was written by a later longwise (format {version}). Upgrade to open it.")
    metadata = migrate_metadata(json.loads(tree.load().attrs["longwise"]), version)
    tables = {
        name: Table.from_arrays(
            {str(key): variable.to_numpy() for key, variable in tree[f"table_{i}"].data_vars.items()}
        )
        for i, name in enumerate(metadata["tables"])
    }
    prepared_model = restore_prepared_model(metadata, tables)
    effects = {name: tree[f"effects_{i}"].to_dataset() for i, name in enumerate(metadata["groups"])}
    for name, dataset in effects.items():
        if not _has_same_levels(prepared_model.design.groups[name], dataset["level"].to_numpy()):
            raise ValueError(f"its effects do not match the levels of '{name}'")
    values, is_free = _read_parameter_values(tree, list_parameters(prepared_model.design))
    samples = Samples(
        settings=Settings(**metadata["settings"]),
        values=values,
        is_free=is_free,
        statistics={
            str(name): variable.to_numpy().astype(float)
            for name, variable in tree["sample_stats"].data_vars.items()
        },
        effects={name: dataset["value"].to_numpy() for name, dataset in effects.items()},
        effect_draw_indices=next(
            (dataset["draw"].to_numpy() for dataset in effects.values()), np.empty(0, np.int64)
        ),
        retry_count=metadata["retries"],
        imputed=tree["imputed"]["value"].to_numpy() if prepared_model.design.imputed_value_count else None,
    )
    return prepared_model, samples, metadata["versions"]


def _read_parameter_values(tree: xr.DataTree, parameters: list[Parameter]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (chains, draws, parameters) values and the mask of free parameters, in the order of `parameters`."""
    parameter_table = tree["parameters"].to_dataset().to_dataframe()
    is_free, sizes = parameter_table["fixed_at"].isna().to_numpy(), tree["posterior"].sizes
    values = np.tile(parameter_table["fixed_at"].to_numpy(), (sizes["chain"], sizes["draw"], 1))
    for kind, draws in tree["posterior"].data_vars.items():
        values[..., is_free & (parameter_table["kind"] == kind).to_numpy()] = draws.to_numpy()
    stored_index: Mapping[tuple[str, ...], int] = {
        labels: i
        for i, labels in enumerate(parameter_table[LABEL_COLUMNS].itertuples(index=False, name=None))
    }
    order = [stored_index[parameter] for parameter in parameters]
    return values[..., order], is_free[order]
