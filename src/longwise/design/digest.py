"""A digest of a design's data, which detects changed data when a run is resumed."""

import hashlib

import numpy as np
import pandas as pd

from longwise.design import Design


def hash_design_data(design: Design) -> str:
    """Return the hexadecimal SHA-256 digest of the arrays, level names and ids of `design`."""
    digest = hashlib.sha256()
    for response in design.responses:
        arrays = [
            response.records,
            response.y,
            response.remainder,
            response.constraint_index,
            *response.data.values(),
        ]
        for predictor in response.predictors:
            arrays += [
                predictor.matrix,
                predictor.offset,
                *(loading.matrix for loading in predictor.loadings.values()),
            ]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
    for event in design.events:
        arrays = [event.rows, event.start, event.stop, event.count, event.hazard_at_stop.linear.matrix]
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
    for group in design.groups.values():
        for array in group.gap, *group.level.values():
            digest.update(np.ascontiguousarray(array).data)
    for array in design.remainders, *(records.size for records in design.records.values()):
        digest.update(np.ascontiguousarray(array).data)
    for frame in (
        *(records.frame for records in design.records.values()),
        *(group.labels for group in design.groups.values()),
    ):
        if len(frame.columns):  # level names and ids, which the matrices do not contain
            digest.update(pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes())
    return digest.hexdigest()
