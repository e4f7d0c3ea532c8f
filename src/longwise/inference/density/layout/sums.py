"""Builds the memory layout of the rate sums: remainders, zero-truncation constraints, and unresolved constraints."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from longwise.arrays import IntArray
from longwise.compiled.simd import LANE_COUNT
from longwise.design import Design
from longwise.inference.density.kernel import sums as kernel
from longwise.inference.density.kernel.structs import RateSums, UnresolvedConstraint
from longwise.inference.density.layout.observations import ObservationBatchLayout
from longwise.inference.density.layout.packing import WorkspaceAllocator, pack_slots, rank_within_groups
from longwise.model.constraints import find_unresolved_constraints, get_remainder_totals


@dataclass(frozen=True, eq=False)
class RateSumLayout:
    struct: RateSums
    # Per sum: its tile, the address of its log density term, and one of its rows in the main table.
    tile: IntArray
    log_density_addresses: IntArray
    row: IntArray


def build_rate_sum_layout(
    design: Design, batches: list[ObservationBatchLayout], allocator: WorkspaceAllocator
) -> RateSumLayout | None:
    """Return the layout of the sums, or None if no observation enters a sum."""
    summands = _tabulate_summands(design, batches)
    summands["count"] = get_remainder_totals(design, summands["remainder"].to_numpy())
    has_remainder, is_selected = summands["count"] > 0, summands["constraint"] >= 0
    is_unresolved = find_unresolved_constraints(design)[summands["constraint"]]
    splits = summands.loc[is_unresolved & has_remainder, ["remainder", "constraint"]].drop_duplicates()
    split_summands = summands.merge(splits.rename(columns={"constraint": "unresolved"}), on="remainder")
    missing = summands.loc[is_unresolved & summands["y"].isna() & (summands["remainder"] < 0)]

    # A sum is identified by its kind, its remainder index and its constraint index.
    key_columns = ["kind", "remainder", "constraint"]
    split_kinds = np.where(
        split_summands["constraint"] == split_summands["unresolved"], "selected", "unselected"
    )
    entries = pd.concat([
        summands.loc[has_remainder].assign(kind="remainder", constraint=-1, weight=1.0),
        summands.loc[is_selected].assign(kind="truncation", remainder=-1, weight=1.0),
        missing.assign(kind="missing", weight=1.0),
        # Every unresolved constraint needs a sum of missing rates, even if that sum is empty.
        summands.loc[is_unresolved].drop_duplicates("constraint").assign(kind="missing", remainder=-1, weight=0.0),
        split_summands.assign(kind=split_kinds, constraint=split_summands["unresolved"], weight=1.0),
    ])  # fmt: skip
    if entries.empty:
        return None
    sum_indices = entries.groupby(key_columns, sort=False).ngroup().to_numpy()
    sums = entries.drop_duplicates(key_columns)

    sum_tile, tile = sums["tile"].to_numpy(), entries["tile"].to_numpy()
    totals = allocator.allocate_blocks(pack_slots(sum_tile), sum_tile, kernel.FRAME_SIZE)
    allocation = allocator.allocate_blocks(
        pack_slots(tile, rank_within_groups(sum_indices), sum_indices), tile, 1
    )
    gather_indices = [
        allocation.build_gather_indices(entries[name].to_numpy()) for name in ("eta", "eta_bar")
    ]
    gather_indices.append(allocation.build_gather_indices(totals.compute_addresses()[sum_indices]))
    remainders = np.where(sums["kind"] == "remainder", sums["count"], 0.0)
    truncation_mask = np.where(sums["kind"] == "truncation", 1.0, 0.0)
    unresolved_constraints, unresolved_tile = _build_unresolved_constraints(
        sums.assign(address=totals.compute_addresses(kernel.SUM_OFFSET))
    )
    struct = RateSums(
        summands=allocation.build_block_set(
            gather_indices, [allocation.scatter_to_lanes(entries["weight"].to_numpy())]
        ),
        totals=totals.build_block_set(
            columns=[totals.scatter_to_lanes(remainders), totals.scatter_to_lanes(truncation_mask)]
        ),
        unresolved_constraints=unresolved_constraints,
        unresolved_starts=np.searchsorted(unresolved_tile, np.arange(totals.tile_count + 1)),
    )
    return RateSumLayout(
        struct, sum_tile, totals.compute_addresses(kernel.LOG_DENSITY_OFFSET), sums["row"].to_numpy()
    )


def _tabulate_summands(design: Design, batches: list[ObservationBatchLayout]) -> pd.DataFrame:
    """Return one row for each observation whose rate enters a remainder or a constraint."""
    frames = []
    for batch in batches:
        for slot_index, source in enumerate(batch.plan.sources):
            response, indices = design.responses[source.response_index], source.observation_indices
            columns = {
                "tile": batch.allocation.item_tile,
                "eta": batch.allocation.compute_addresses(batch.struct.eta_offset + slot_index),
                "eta_bar": batch.allocation.compute_addresses(batch.struct.eta_bar_offset + slot_index),
                "row": design.records[response.table].row[response.records[indices]],
                "y": response.y[indices],
                "remainder": response.remainder[indices],
                "constraint": response.constraint_index[indices],
            }
            is_summand = (indices >= 0) & (
                (response.remainder[indices] >= 0) | (response.constraint_index[indices] >= 0)
            )
            frames.append(pd.DataFrame({name: values[is_summand] for name, values in columns.items()}))
    return pd.concat(frames, ignore_index=True)


def _build_unresolved_constraints(sums: pd.DataFrame) -> tuple[list[UnresolvedConstraint], IntArray]:
    """Return the unresolved constraints in the order of their tiles, and those tiles."""
    missing = sums.loc[sums["kind"] == "missing"].sort_values("tile", kind="stable")
    selected, unselected = (sums.loc[sums["kind"] == kind] for kind in ("selected", "unselected"))
    splits = selected.merge(unselected, on=["remainder", "constraint"], suffixes=("", "_unselected"))
    splits_by_constraint = splits.groupby("constraint").indices
    columns = {name: splits[name].to_numpy() for name in ("address", "address_unselected", "count")}
    constraints = []
    for constraint_index, address in zip(missing["constraint"], missing["address"], strict=True):
        split_indices = splits_by_constraint.get(constraint_index, [])
        constraints.append(
            UnresolvedConstraint(
                missing_sum_address=address,
                log_density_address=address + (kernel.LOG_DENSITY_OFFSET - kernel.SUM_OFFSET) * LANE_COUNT,
                remainder_count=len(split_indices),
                selected_sum_addresses=columns["address"][split_indices],
                unselected_sum_addresses=columns["address_unselected"][split_indices],
                remainders=columns["count"][split_indices],
            )
        )
    return constraints, missing["tile"].to_numpy()
