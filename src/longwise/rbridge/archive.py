"""Stores a fit as bytes inside its R object, so that `saveRDS` saves all of it.

The bytes are a NumPy archive of the groups of posterior.nc, so they share its format version and migrations.
Writing HDF5 takes longer than a small fit does.
"""

import io
import json
from typing import Any
from zipfile import BadZipFile

import numpy as np

from longwise.api.fit import Fit
from longwise.errors import StoreError
from longwise.posterior.netcdf import build_netcdf_groups, restore_posterior

_INDEX_NAME = "index"


def pack_fit(fit: Fit) -> bytearray:
    """Return the archive. Its JSON index holds the attributes, the dimensions and the arrays of strings."""
    arrays: dict[str, Any] = {}
    index: dict[str, Any] = {}
    for group_name, group in build_netcdf_groups(fit).items():
        variables = {}
        for name, (dimensions, array) in group.arrays.items():
            if array.dtype.kind in "OT":
                variables[name] = {"dimensions": dimensions, "strings": array.tolist()}
            else:
                variables[name] = {"dimensions": dimensions, "array": f"array_{len(arrays)}"}
                arrays[f"array_{len(arrays)}"] = array
        index[group_name] = {"attributes": group.attributes, "variables": variables}
    arrays[_INDEX_NAME] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, **arrays)
    return bytearray(content.getbuffer())


def unpack_fit(content: bytes | bytearray) -> Fit:
    import xarray as xr

    def read_array(variable: dict[str, Any]) -> np.ndarray:
        return archive[variable["array"]] if "array" in variable else np.array(variable["strings"], object)

    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            datasets = {
                group_name: xr.Dataset(
                    {
                        name: (variable["dimensions"], read_array(variable))
                        for name, variable in group["variables"].items()
                    },
                    attrs=group["attributes"],
                )
                for group_name, group in json.loads(archive[_INDEX_NAME].tobytes()).items()
            }
        return Fit(*restore_posterior(xr.DataTree.from_dict(datasets), "This fit"))
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise StoreError(f"This fit is damaged: {error}") from None
