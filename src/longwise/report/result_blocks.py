"""Divides the derived results among the report's sections, so that the main comparison comes first."""

from longwise.posterior.estimands import DerivedResult, compute_requested_results
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.estimands.results import Priority
from longwise.posterior.result import Posterior
from longwise.report.content import DATA_SECTION, FURTHER_SECTION, MAIN_SECTION, ReportBlock, ReportTable
from longwise.report.estimates import build_charts
from longwise.report.privacy import PrivacyFilter


def build_result_blocks(
    posterior: Posterior, context: EstimandContext, privacy_filter: PrivacyFilter, coefficients: DerivedResult
) -> dict[str, list[ReportBlock]]:
    """Return the blocks by section. `coefficients` are plotted unless another result has a forest plot."""
    results = list(map(privacy_filter.redact_result, compute_requested_results(posterior)))
    main_priority = max([Priority.PROFILE, *(result.priority for result in results)])
    sections: dict[str, list[ReportBlock]] = {MAIN_SECTION: [], DATA_SECTION: [], FURTHER_SECTION: []}
    section_by_priority = {main_priority: MAIN_SECTION, Priority.DATA_DESCRIPTION: DATA_SECTION}
    has_forest = False
    for result in results:
        block = _build_block(result, context, privacy_filter)
        has_forest |= bool(block.charts and result.plot and result.plot.kind == "forest")
        sections[section_by_priority.get(result.priority, FURTHER_SECTION)].append(block)
    for chart in () if has_forest else build_charts(coefficients, context, privacy_filter):
        section = FURTHER_SECTION if sections[MAIN_SECTION] else MAIN_SECTION
        sections[section].append(ReportBlock(chart.title, charts=[chart]))
    return sections


def _build_block(
    result: DerivedResult, context: EstimandContext, privacy_filter: PrivacyFilter
) -> ReportBlock:
    charts = list(build_charts(result, context, privacy_filter))
    is_profile = bool(charts and result.plot and result.plot.kind == "profile")
    # For a profile without contrasts the figure is primary, so the table is collapsed.
    is_collapsed = is_profile and result.table["no_effect"].isna().all()
    files = {result.name: result.table}
    if result.observed_means is not None:
        files[f"observed-means-{result.name.partition('-')[0]}"] = result.observed_means
    return ReportBlock(
        result.title,
        result.caption,
        paragraphs=result.findings,
        tables=[ReportTable(result.wide, is_collapsed=is_collapsed)] * (not result.wide.empty),
        charts=charts,
        files=files,
    )
