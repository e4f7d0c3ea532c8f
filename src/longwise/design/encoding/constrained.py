"""Finds the columns that `clda(visit, arm)` omits."""

from longwise.design.encoding.coding import DesignColumn
from longwise.design.encoding.levels import find_level, format_key
from longwise.design.encoding.variables import FactorVariable, Variables, get_factor_source
from longwise.design.roles.roles import Roles
from longwise.formula.clda import ConstrainedInteraction


def is_constrained_to_zero(column: DesignColumn, variables: Variables, roles: Roles) -> bool:
    """Return whether `column` is a difference between the arms of a `clda` at baseline, or before it."""
    if not isinstance(column.term, ConstrainedInteraction):
        return False
    node, arm_node = column.term
    variable, name = variables[node], get_factor_source(node).label
    if not isinstance(variable, FactorVariable):
        raise node.make_error(f"clda needs visits as levels. Write clda(factor({name}), {arm_node.label}).")
    if roles.time != name:
        raise node.make_error(
            f'clda needs {name} to be the time. Add time = "{name}" at the top of the model.'
        )
    baseline = None if roles.baseline is None else find_level(roles.baseline, variable.levels.names)
    if baseline is None:
        raise node.make_error(
            f"clda needs the baseline values as rows, and no value of {name} marks a baseline. If the data "
            f"include one, add profile.{format_key(name)} = VALUE."
        )
    level, baseline_level = dict(column.components)[node], variable.levels.names.index(baseline)
    return level == baseline_level or (roles.is_time_ordered and level < baseline_level)
