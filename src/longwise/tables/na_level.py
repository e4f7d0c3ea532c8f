"""Distinguish the level `NA`, as for North America or Namibia, from R's missing-value token."""

import re
from collections.abc import Sequence

import numpy as np

from longwise.tables.column import Column

_REGIONS = {"emea", "apac", "latam", "mena", "eu", "eur", "europe", "asia"}
_CODE = re.compile("[A-Z]{2}")
# Genotypes, Roman numerals, yes and no, and tumour responses: sets of codes that never include NA.
_CLOSED_SETS = (
    re.compile("[ACGT]{2}"),
    re.compile("[IV0]+[ABC]?"),
    re.compile("YES|NO"),
    re.compile("CR|PR|SD|PD|NE"),
)


def resembles_level(other_levels: Sequence[str]) -> bool:
    """Whether `NA` could be one more of `other_levels`: two-letter codes, or regions of the world."""
    names = {level.casefold() for level in other_levels}
    if not names or "north america" in names:
        return False
    if any(all(map(pattern.fullmatch, other_levels)) for pattern in _CLOSED_SETS):
        return False
    code_count = sum(bool(_CODE.fullmatch(level)) for level in other_levels)
    return 2 * code_count >= len(other_levels) or bool(names & _REGIONS)


def check_na_level(column: Column, groups: Sequence[Column]) -> None:
    """Reject an `NA` that resembles a level, unless each of `groups` has an id with both `NA` and a level.

    A subject's region does not change, so an `NA` among the other rows of one subject is a missing value.
    """
    if column.is_ambiguous_na is None or not column.is_ambiguous_na.any():
        return
    is_na, is_level = column.is_ambiguous_na[column.codes], column.is_present[column.codes]
    if groups and all(np.isin(group.codes[is_na], group.codes[is_level]).any() for group in groups):
        return
    raise column.make_cell_error(
        int(is_na.argmax()),
        f"{is_na.sum():,} cells hold NA, which could be a level like the column's others or a missing value. "
        f'If it is a level, name it in the model file: recode.{column.toml_key} = {{ NA = "North America" }}, for '
        f'example. If it is missing, add missing_in.{column.toml_key} = ["NA"].',
        cell="NA",
    )
