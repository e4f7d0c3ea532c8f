"""The report's Data section: the numbers of subjects and values, the columns' roles, and what was left out."""

from collections.abc import Iterator

import numpy as np

from longwise.design.encoding.scope import format_count
from longwise.posterior.data_summary import (
    count_observations,
    find_file_rows,
    find_used_rows,
    format_unit_counts,
    list_linked_events,
)
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.covariates.visits import describe_absent_visits
from longwise.posterior.result import Posterior
from longwise.report.content import ReportBlock, ReportTable
from longwise.report.event_text import build_event_count_blocks
from longwise.report.phrases import get_outcome_labels
from longwise.report.privacy import get_file_name, redact_roles, redact_warnings

_COUNT_HEADERS = {"values": "Used", "missing": "Missing", "left out": "Left out"}


def build_data_blocks(posterior: Posterior, context: EstimandContext) -> Iterator[ReportBlock]:
    design = posterior.design
    items = [
        f"{get_file_name(table.name)}: {format_count(np.count_nonzero(~table.origin.is_added), 'row')}"
        for table in posterior.prepared_model.tables.values()
    ]
    if not design.responses:
        yield ReportBlock(items=items)
        yield from build_event_count_blocks(context)
        return
    if design.subject:
        row_counts = np.bincount(context.subject_index, find_file_rows(design))
        unused_count = len(row_counts) - len(np.unique(context.subject_index[find_used_rows(design)]))
        items.append(
            f"{len(row_counts):,} subjects ({':'.join(design.subject)}), with {row_counts.mean():.1f} rows on average"
            + f"; {unused_count:,} of them with no value that could be used" * bool(unused_count)
        )
    counts = count_observations(design)[["outcome", "family", *_COUNT_HEADERS]]
    wide = counts.set_index("outcome")[list(_COUNT_HEADERS)].map("{:,}".format)
    wide = wide.rename(index=get_outcome_labels(context), columns=_COUNT_HEADERS).rename_axis("Outcome")
    linked_events = " or ".join(map(context.get_label, list_linked_events(design)))
    exception = (
        f" Apart from what is lost to {linked_events}, which is modelled, the" if linked_events else " The"
    )
    yield ReportBlock(
        caption="Counts are of the rows in the data, or of listed units. A missing value is an empty cell, and a "
        f"value is left out if its row lacks a covariate.{exception} analysis assumes that whatever is missing is "
        "missing at random: that, given what was observed, the reason has nothing to do with the value itself.",
        items=[*items, *describe_absent_visits(context), *format_unit_counts(design)],
        tables=[ReportTable(wide)],
        files={"data": counts},
    )
    yield from build_event_count_blocks(context)


def build_assumption_blocks(posterior: Posterior, context: EstimandContext) -> Iterator[ReportBlock]:
    roles = redact_roles(context)
    if descriptions := roles.describe():
        yield ReportBlock("Roles of the columns", items=[f"{role}: {text}" for role, text in descriptions])
    if warnings := redact_warnings(posterior.prepared_model, roles):
        yield ReportBlock("Left out or assumed", items=warnings)
