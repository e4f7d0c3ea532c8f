"""Generate a commented model file for a table, with roles inferred from its columns' names and values."""

import json
import os
from pathlib import Path
from textwrap import fill

import pandas as pd

from longwise.design import MAIN, Roles, build_design
from longwise.design.encoding.scope import is_date, is_text
from longwise.design.priors.resolution import resolve_priors
from longwise.design.row_selection import RowSelector
from longwise.design.scaffold.adam import draft_adam_model
from longwise.design.scaffold.candidates import CandidateModel, generate_candidates
from longwise.design.stacked_columns import select_first_imputation
from longwise.errors import DataError, LongwiseError
from longwise.families import FAMILIES
from longwise.spec import load_model_spec
from longwise.spec.source import FileSource
from longwise.tables import Table
from longwise.tables.redcap import (
    ARM_COLUMN,
    EVENT_COLUMN,
    convert_redcap_export,
    find_record_column,
    is_metadata_column,
    is_redcap_export,
)

_MAX_COLUMNS = 300

_TEMPLATE = """\
# A starting model. The roles of the columns are guesses: read them over before you rely on a fit.
# `longwise check` on this file shows what is understood, and `longwise fit` fits it.

{source}
# missing = [-99]  # codes that mean missing, besides an empty cell and NA

# The roles that follow from the formula and the data. To change one, state it.
{roles}

# The columns:
{columns}

# The level that a factor's others are compared with. The default is its first.
{reference}

# The order of a factor's levels. Text visits need it, unless their labels show it.
# [levels]
# visit = ["Screening", "Day 14", "End"]

# One [[outcome]] for each outcome. A group that several of them name has one covariance across them all.
#   (1 | id)         an intercept for each subject
#   (1 + t | id)     and a slope
#   ar1(t | id)      visits that are close in time are alike; car1 for irregular times
{families}
[[outcome]]
formula = {formula}
{family_keys}{residual}

# The default priors are weakly informative, and follow the scale of the data.
# [priors]
# coefficients = "normal(mean=0, sd=10)"
"""


def generate_model_file(table: Table, data: Path, out: Path, sheet: str | None) -> tuple[str, str | None]:
    """Return the text of a model file at `out` for `table`, which was read from `sheet` of the file `data`.

    The second result is the inferred formula, or None if no candidate formula is valid for the data.
    """
    if not len(table):
        raise DataError(f"{table.name} has headers but no rows of data.")
    table = select_first_imputation(table)
    is_redcap = is_redcap_export(table)
    visits = convert_redcap_export(table, FileSource(), (), (), ()) if is_redcap else table
    names = visits.columns[:_MAX_COLUMNS]
    names += tuple(name for name in (EVENT_COLUMN, ARM_COLUMN) if is_redcap and visits.has_column(name))
    columns = {name: _try_read_covariate(visits, name) for name in names}
    usable_columns = {
        name: values
        for name, values in columns.items()
        if isinstance(values, pd.Series) and "`" not in name and not (is_redcap and is_metadata_column(name))
    }
    subject = find_record_column(table) if is_redcap else None
    # An ADaM column's name gives its role. If the column is invalid, the draft still uses it, so that
    # `longwise check` reports the error and no other model is fitted in silence.
    adam_model = draft_adam_model(
        {name: _read_text(visits, name) if values is None else values for name, values in columns.items()}
    )
    candidates = (
        [adam_model]
        if adam_model
        else generate_candidates(usable_columns, subject if subject in usable_columns else None)
    )
    candidate_roles = (
        (candidate, _validate_candidate(candidate, table, is_redcap=is_redcap)) for candidate in candidates
    )
    selected_model, roles = next(
        ((candidate, roles) for candidate, roles in candidate_roles if roles), (adam_model, Roles())
    )
    source = {"data": _format_data_path(data.resolve(), out.resolve().parent), "sheet": sheet}
    text = _format_model_file(selected_model or CandidateModel(), roles, source, columns, is_redcap=is_redcap)
    return text, selected_model.formula if selected_model else None


def _read_text(table: Table, name: str) -> pd.Series:
    """Return the unparsed cells of the column `name` as a categorical, or missing values if it cannot be loaded."""
    try:
        column = table.get_column(name)
    except LongwiseError:
        return pd.Series(index=range(len(table)), dtype=float)
    return pd.Series(column.format_entries().take(column.codes).to_pylist(), dtype="category")


def _try_read_covariate(table: Table, name: str) -> pd.Series | None:
    try:
        return table.read_covariate(name)
    except LongwiseError:
        return None


def _format_model_file(
    selected_model: CandidateModel,
    roles: Roles,
    source: dict[str, str | None],
    columns: dict[str, pd.Series | None],
    *,
    is_redcap: bool,
) -> str:
    keys = source | {"time_unit": "days" if selected_model.has_dates else None}
    reference = '# [reference]\n# arm = "placebo"'
    if selected_model.reference:
        reference = "[reference]\n" + " = ".join(map(_format_toml_string, selected_model.reference))
    lines = [f"{key} = {_format_toml_string(value)}" for key, value in keys.items() if value is not None]
    lines += ["redcap = true  # copies baseline fields to each record's visits"] * is_redcap
    if selected_model.where:
        lines.append(f"where = {_format_toml_string(selected_model.where)}")
        lines += [f"# {_format_toml_string(comment)[1:-1]}" for comment in selected_model.comments]
    return _TEMPLATE.format(
        source="\n".join(lines),
        residual=f"\nresidual = {_format_toml_string(selected_model.residual)}"
        if selected_model.residual
        else "",
        columns="\n".join(
            f"#   {_format_toml_string(name)}: {_describe_column(values)}" for name, values in columns.items()
        ),
        roles=_format_role_keys(roles),
        reference=reference,
        formula=_format_toml_string(selected_model.formula),
        family_keys="\n".join(
            f"{key} = {json.dumps(value)}" for key, value in selected_model.family_keys.items()
        ),
        families=fill(f"# The families: {', '.join(FAMILIES)}.", 110, subsequent_indent="# "),
    )


def _format_toml_string(text: str) -> str:
    """Quote `text` on one line, and escape the control characters that JSON allows and TOML forbids."""
    return "".join(
        character if character.isprintable() else f"\\U{ord(character):08X}"
        for character in json.dumps(text, ensure_ascii=False)
    )


def _describe_column(values: pd.Series | None) -> str:
    """Describe `values` by counts only, since model files are shared more widely than data."""
    if values is None:
        return "cannot be read as it is. Use it in a formula, and `longwise check` says why"
    kind = "text" if is_text(values) else "dates" if is_date(values) else "numbers"
    missing_note = f", {values.isna().sum():,} missing" if values.isna().any() else ""
    return f"{kind}, {values.nunique():,} distinct{missing_note}"


def _validate_candidate(candidate: CandidateModel, table: Table, *, is_redcap: bool) -> Roles | None:
    """Return the roles that a fit of `candidate` would resolve, or None if it would reject the data."""
    reference = dict([candidate.reference] if candidate.reference else [])
    keys = {
        **candidate.family_keys,
        "reference": reference,
        "time_unit": "days" if candidate.has_dates else None,
        "redcap": is_redcap,
        "where": candidate.where,
        "residual": candidate.residual,
    }
    try:
        model = load_model_spec(candidate.formula, **keys)
        design = build_design(
            model, {MAIN: RowSelector(model)(table, model, MAIN, lambda selected: selected)}
        )
        resolve_priors(design, model.flatten_priors())
    except LongwiseError:
        return None
    return design.roles


def _format_data_path(data: Path, directory: Path) -> str:
    """Return `data` relative to `directory`, or absolute if they are on different Windows drives."""
    try:
        return Path(os.path.relpath(data, directory)).as_posix()
    except ValueError:
        return data.as_posix()


def _format_role_keys(roles: Roles) -> str:
    keys = {"subject": next(iter(roles.subject), None), "time": roles.time, "arm": roles.arm}
    return "\n".join(f"# {key} = {_format_toml_string(column or 'COLUMN')}" for key, column in keys.items())
