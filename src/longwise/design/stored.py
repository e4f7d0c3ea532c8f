"""The part of a design that a fit stores, so that changed rules cannot change the meaning of its draws."""

from collections.abc import Mapping
from dataclasses import dataclass

from longwise.design.design import Design
from longwise.design.encoding.variables import FactorLevels
from longwise.design.roles.roles import Roles
from longwise.model.structure import MAIN


@dataclass(frozen=True)
class StoredDesign:
    roles: Roles | None  # None: resolve them from the model and the data
    # Each factor's level names in coding order. None for format 1, which coded them as the table lists them.
    levels: Mapping[str, tuple[str, ...]] | None

    def get_level_orders(self, table: str) -> dict[str, tuple[str, ...]]:
        """Return the level order of each factor label, for the outcomes on `table`."""
        levels, prefix = self.levels or {}, _format_prefix(table)
        return {
            **levels,
            **{key.removeprefix(prefix): levels[key] for key in levels if key.startswith(prefix)},
        }


def extract_stored_design(design: Design) -> StoredDesign:
    levels: dict[str, tuple[str, ...]] = {}
    for table, transform_state in design.encoder.transform_states.items():
        for factor in (state for state in transform_state.values() if isinstance(state, FactorLevels)):
            if levels.setdefault(factor.label, factor.names) != factor.names:  # two tables have this column
                levels[_format_prefix(table) + factor.label] = factor.names
    covariate_levels = {
        name: covariate.labels for name, covariate in design.covariates.items() if covariate.labels
    }
    return StoredDesign(design.roles, covariate_levels | levels)


def _format_prefix(table: str) -> str:
    return "" if table == MAIN else f"units.{table}."
