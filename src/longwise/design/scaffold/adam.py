"""The candidate MMRM for a table with the columns of a CDISC ADaM basic data structure."""

import re
from collections.abc import Sequence
from copy import deepcopy

import pandas as pd

from longwise.design.encoding.scope import format_level, is_text
from longwise.design.roles.visit_labels import find_baseline_label
from longwise.design.scaffold.candidates import CandidateModel, Columns, find_control_level, quote_name

# Each is in order of preference.
_ARM_COLUMNS = ("TRT01P", "TRTP", "ARMCD", "ARM", "TRT01A", "TRTA")
_POPULATION_FLAGS = ("FASFL", "ITTFL")
_UNPLANNED_VISIT = re.compile(
    r"unsched|end ?point|end of|\b(?:eot|eos|locf|last|early|discont\w*|withdraw\w*)\b", re.IGNORECASE
)
_MAX_LISTED_PARAMETERS = 20


def draft_adam_model(columns: Columns) -> CandidateModel | None:
    """Return the MMRM of the most frequent parameter, if `columns` are those of an ADaM data set."""
    headers = {name.upper(): name for name in columns if columns[name].notna().any()}
    outcome, baseline = _select_outcome(list(headers))
    visit = next(filter(headers.__contains__, ("AVISIT", "AVISITN")), None)
    if not ("USUBJID" in headers and visit and outcome):
        return None
    selection = _RowSelection(pd.DataFrame({key: columns[name] for key, name in headers.items()}), headers)
    comments = selection.select_parameter(outcome)
    selection.select_flagged_rows()
    selection, lost_subject_count = _select_visits(
        selection, outcome, excludes_baseline=baseline is not None or outcome.endswith("CHG")
    )
    if lost_subject_count:
        comments.append(
            f"Subjects with no row after baseline, whom `where` excludes: {lost_subject_count}. For estimands to "
            f"impute them, give each a row after baseline with an empty {headers[outcome]}."
        )
    rows = selection.rows

    def format_factor(key: str) -> str:
        return headers[key] if is_text(rows[key]) else f"factor({headers[key]})"

    arm = next((key for key in _ARM_COLUMNS if key in rows and rows[key].nunique() > 1), None)
    covariates = [quote_name(headers[baseline])] if baseline and rows[baseline].notna().any() else []
    covariates += [format_factor(arm)] if arm else []
    right_side, residual = " + ".join(covariates) or "1", None
    if rows[visit].nunique() > 1:
        factor = f"({right_side})" if len(covariates) > 1 else right_side
        right_side = format_factor(visit) + f" * {factor}" * bool(covariates)
        residual = f"us({format_factor(visit)} | {headers['USUBJID']})"
    return CandidateModel(
        f"{quote_name(headers[outcome])} ~ {right_side}",
        reference=find_control_level(headers[arm], rows[arm]) if arm else None,
        residual=residual,
        where=" and ".join(selection.conditions) or None,
        comments=tuple(comments),
    )


def _select_outcome(names: Sequence[str]) -> tuple[str | None, str | None]:
    """Return the outcome and its baseline: `CHG` or `AVAL` with `BASE`, or else `X_CHG` or `X` with `X_BL`."""
    for outcome in filter(names.__contains__, ("CHG", "AVAL")):
        return outcome, "BASE" if "BASE" in names else None
    for baseline in (name for name in names if name.endswith("_BL")):
        stem = baseline.removesuffix("_BL")
        for outcome in filter(names.__contains__, (f"{stem}_CHG", stem)):
            return outcome, baseline
    return None, None


class _RowSelection:
    """The conditions of `where`, and the `rows` that meet them. The columns of `rows` have upper-case names."""

    def __init__(self, rows: pd.DataFrame, headers: dict[str, str]) -> None:
        self.rows, self._headers = rows, headers
        self.conditions: list[str] = []

    def _add_condition(self, key: str, comparison: str, is_match: pd.Series) -> None:
        if is_match.any():
            self.conditions.append(f"{self._headers[key]} {comparison}")
            self.rows = self.rows[is_match]

    def _exclude_levels(self, key: str, levels: Sequence[str]) -> None:
        if levels:
            literals = ", ".join(map(_quote_text, levels))
            comparison = f"not in ({literals})" if len(levels) > 1 else f"!= {literals}"
            self._add_condition(key, comparison, ~self.rows[key].isin(levels))

    def _list_levels(self, key: str) -> list[str]:
        is_text_column = key in self.rows and is_text(self.rows[key])
        return sorted(self.rows[key].dropna().unique()) if is_text_column else []

    def select_parameter(self, outcome: str) -> list[str]:
        """Select the parameter with the most values of `outcome`, and return a comment that lists the others."""
        parameters = self._list_levels("PARAMCD")
        if not parameters:
            return []
        counts = self.rows.groupby("PARAMCD", observed=True)[outcome].count()
        parameter = max(parameters, key=counts.__getitem__)
        self._add_condition("PARAMCD", f"== {_quote_text(parameter)}", self.rows["PARAMCD"] == parameter)
        others = [_quote_text(name) for name in parameters if name != parameter]
        suffix = " and more" * (len(others) > _MAX_LISTED_PARAMETERS)
        return [f"The other parameters are {', '.join(others[:_MAX_LISTED_PARAMETERS])}{suffix}."] * bool(
            others
        )

    def select_flagged_rows(self) -> None:
        """Select the population and the analysis records, without the derived ones such as LOCF imputations."""
        populations = [key for key in _POPULATION_FLAGS if "Y" in self._list_levels(key)]
        for key in (*populations[:1], "ANL01FL"):
            if "Y" in self._list_levels(key):
                self._add_condition(key, "== 'Y'", self.rows[key] == "Y")
        self._exclude_levels("DTYPE", [level for level in self._list_levels("DTYPE") if level != "AVERAGE"])

    def select_visits(self, *, excludes_baseline: bool) -> None:
        """Select the planned visits after the baseline or, unless `excludes_baseline`, from the baseline on."""
        rows, label = self.rows, find_baseline_label(self._list_levels("AVISIT"))
        is_flagged = rows["ABLFL"] == "Y" if "Y" in self._list_levels("ABLFL") else None
        if "AVISITN" in rows and not is_text(numbers := rows["AVISITN"]):
            is_baseline = (
                rows["AVISIT"] == label if label else numbers == 0 if is_flagged is None else is_flagged
            )
            if is_baseline.any() and pd.notna(number := numbers[is_baseline].max()):
                symbol, is_match = (">", numbers > number) if excludes_baseline else (">=", numbers >= number)
                self._add_condition("AVISITN", f"{symbol} {format_level(float(number))}", is_match)
        elif excludes_baseline and label:
            self._exclude_levels("AVISIT", [label])
        elif excludes_baseline and is_flagged is not None:
            self._add_condition("ABLFL", "!= 'Y'", ~is_flagged)
        labels = self._list_levels("AVISIT")
        unplanned_labels = [label for label in labels if _UNPLANNED_VISIT.search(label)]
        self._exclude_levels("AVISIT", unplanned_labels)
        if labels and self.rows["AVISIT"].hasnans:
            self._add_condition("AVISIT", "!= ''", self.rows["AVISIT"].notna())


def _select_visits(
    selection: _RowSelection, outcome: str, *, excludes_baseline: bool
) -> tuple[_RowSelection, int]:
    """Return `selection` with its visits selected, and the number of subjects whom that excludes.

    Baseline rows without a value of `outcome` are retained if they are some subject's only rows. They do not
    change the fit, and estimands need every randomised subject.
    """
    inclusive = deepcopy(selection)
    inclusive.select_visits(excludes_baseline=False)
    selection.select_visits(excludes_baseline=excludes_baseline)
    lost_subject_count = inclusive.rows["USUBJID"].nunique() - selection.rows["USUBJID"].nunique()
    if lost_subject_count and inclusive.rows[outcome].count() == selection.rows[outcome].count():
        return inclusive, 0
    return selection, lost_subject_count


def _quote_text(text: str) -> str:
    return f'"{text}"' if "'" in text else f"'{text}'"
