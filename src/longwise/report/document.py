"""Assembles the sections of a report from a posterior, and writes its files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from longwise.errors import ModelError, format_suggestion
from longwise.evaluation.misfit import find_misfits
from longwise.evaluation.predictive_checks import check_model
from longwise.posterior.estimands.context import EstimandContext
from longwise.posterior.result import Posterior
from longwise.report import methods_text, page, parameters
from longwise.report.canvas import FORMATS, export_figure, use_report_style
from longwise.report.checks import CheckBlockBuilder, build_sensitivity_block
from longwise.report.content import (
    DATA_SECTION,
    FURTHER_SECTION,
    MAIN_SECTION,
    ReportBlock,
    ReportChart,
    ReportContent,
)
from longwise.report.data_text import build_assumption_blocks, build_data_blocks
from longwise.report.dropout import build_dropout_blocks
from longwise.report.model_text import build_model_blocks
from longwise.report.phrases import format_enumeration, get_outcome_facets
from longwise.report.prior_text import build_prior_blocks
from longwise.report.privacy import PrivacyFilter, infer_subject_role
from longwise.report.result_blocks import build_result_blocks
from longwise.report.subjects import build_subject_blocks
from longwise.report.tick_artist import use_shared_ticks
from longwise.storage.atomic import PRIVATE_DIRECTORY_MODE
from longwise.storage.csv_export import write_csv

PAGE_FILE_NAME, TABLES_DIRECTORY, FIGURES_DIRECTORY = "report.html", "tables", "figures"
WORD_FILE_NAME = "report.docx"
REPORT_FORMATS = ("html", "docx")


class Report:
    """The tables and figures of a fit, keyed by file stem. Participants are identified only if `subjects` is true.

    A part that raises an exception is omitted and marked on the page, and the error is appended to
    `failures`.
    """

    def __init__(self, posterior: Posterior, *, subjects: bool = False) -> None:
        self._original_posterior, self._posterior, self._includes_subjects = (
            posterior,
            infer_subject_role(posterior),
            subjects,
        )
        self._context = EstimandContext(self._posterior.prepared_model, is_private=not subjects)
        self._privacy_filter = PrivacyFilter(self._context)
        self._summary = self._privacy_filter.select_parameters(posterior.summary)
        self._is_prior_only = parameters.find_prior_only_parameters(posterior)
        self.failures: list[str] = []

    @property
    def methods(self) -> str:
        """The methods paragraph for a paper."""
        return self._privacy_filter(
            methods_text.format_methods(self._posterior, self._context, self._privacy_filter)
        )

    @cached_property
    def misfits(self) -> list[str]:
        """The predictive checks that fail grossly, as stated at the top of the page."""
        try:
            return list(map(self._privacy_filter, find_misfits(self._original_posterior)))
        except Exception as error:
            self._record_failure("The search for gross misfit", error)
            return []

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The tidy tables, keyed by the stems of their CSV files."""
        return {name: table for block in self._blocks for name, table in block.files.items()}

    @property
    def figure_names(self) -> list[str]:
        return list(self._charts)

    def figure(self, name: str) -> Figure:
        """Return a new matplotlib figure that is not registered with pyplot.

        Parameters
        ----------
        name : str
            One of `figure_names`.
        """
        if name not in self._charts:
            hint = format_suggestion(name, self._charts) or f" Its figures are {', '.join(self._charts)}."
            raise ModelError(f"The report has no figure '{name}'.{hint}")
        return self._charts[name].render().figure

    def __repr__(self) -> str:
        return f"Tables: {', '.join(self.tables)}\nFigures: {', '.join(self._charts)}"

    @property
    def _blocks(self) -> list[ReportBlock]:
        return [block for blocks in self._sections.values() for block in blocks]

    @cached_property
    def _charts(self) -> dict[str, ReportChart]:
        return {chart.name: chart for block in self._blocks for chart in block.charts}

    @cached_property
    def _sections(self) -> dict[str, list[ReportBlock]]:
        posterior, summary = self._posterior, self._summary
        builders: dict[str, list[Callable[[], Iterable[ReportBlock]]]] = {
            MAIN_SECTION: [lambda: self._result_blocks[MAIN_SECTION]],
            DATA_SECTION: [
                partial(build_data_blocks, posterior, self._context),
                lambda: self._result_blocks[DATA_SECTION],
                partial(build_dropout_blocks, self._context),
                partial(build_assumption_blocks, posterior, self._context),
            ],
            "Model": [partial(build_model_blocks, posterior, self._context, self._privacy_filter)],
            "Priors": [partial(build_prior_blocks, posterior, self._privacy_filter)],
            FURTHER_SECTION: [lambda: self._result_blocks[FURTHER_SECTION]],
            "Subjects": [partial(build_subject_blocks, posterior, self._context)] * self._includes_subjects,
            "Convergence": [partial(parameters.build_trace_blocks, posterior, summary)],
            "Checks": [self._build_posterior_check_blocks, self._build_prior_check_blocks],
            "Parameters": [
                partial(
                    parameters.build_summary_blocks,
                    summary,
                    len(posterior.parameters) - len(summary),
                    self._is_prior_only,
                )
            ],
        }
        sections = {
            title: [
                block
                for build_blocks in section_builders
                for block in self._build_blocks_or_placeholder(title, build_blocks)
            ]
            for title, section_builders in builders.items()
        }
        return {title: blocks for title, blocks in sections.items() if blocks}

    def _build_blocks_or_placeholder(
        self, title: str, build_blocks: Callable[[], Iterable[ReportBlock]]
    ) -> Iterator[ReportBlock]:
        """Yield the redacted blocks of `build_blocks`. If it raises, record the error and yield a placeholder."""
        try:
            yield from map(self._privacy_filter.redact_block, build_blocks())
        except Exception as error:
            self._record_failure(f"Part of the section {title}", error)
            # The error message may quote the data, so it is not written to the page.
            yield ReportBlock(
                caption="Part of this section could not be made. Run longwise report to see why."
            )

    def _record_failure(self, part_name: str, error: Exception) -> None:
        self.failures.append(f"{part_name} could not be made ({type(error).__name__}: {error}).")

    @cached_property
    def _result_blocks(self) -> dict[str, list[ReportBlock]]:
        return build_result_blocks(
            self._posterior,
            self._context,
            self._privacy_filter,
            parameters.build_coefficient_result(self._summary, self._is_prior_only),
        )

    def _build_posterior_check_blocks(self) -> Iterator[ReportBlock]:
        checks = check_model(self._posterior)
        builder = CheckBlockBuilder(checks, self._context, self._privacy_filter, "posterior")
        yield from (
            builder.build_overall_block(),
            *builder.build_distribution_blocks(),
            *builder.build_pattern_blocks(),
        )
        if checks.sensitivity is not None:
            yield build_sensitivity_block(self._privacy_filter.select_parameters(checks.sensitivity))

    def _build_prior_check_blocks(self) -> Iterator[ReportBlock]:
        try:
            checks = check_model(self._posterior, prior=True)
        except ModelError as error:  # For example, an improper prior cannot be sampled.
            yield ReportBlock("Prior predictive checks", f"These do not apply. {error}")
            return
        builder = CheckBlockBuilder(checks, self._context, self._privacy_filter, "prior")
        yield from (builder.build_overall_block(), *builder.build_distribution_blocks())

    def write(
        self, output_directory: Path, formats: Sequence[str] = ("svg",), report_format: str = "html"
    ) -> None:
        """Write the page, a CSV file of each table, and each figure in `formats`. `output_directory` must be empty.

        The `report_format` "docx" adds a Word document.
        """
        validate_formats(formats)
        if report_format not in REPORT_FORMATS:
            raise ModelError(
                f"There is no report format '{report_format}'. Choose from {', '.join(REPORT_FORMATS)}."
            )
        if report_format == "docx":
            from longwise.report import word
        for name in TABLES_DIRECTORY, FIGURES_DIRECTORY:
            (output_directory / name).mkdir(PRIVATE_DIRECTORY_MODE)
        for name, table in self.tables.items():
            write_csv(table, output_directory / TABLES_DIRECTORY / f"{name}.csv")
        svg_panels, word_images = {}, {}
        with use_report_style():
            for name, chart in self._charts.items():
                try:
                    panel_figure = chart.render()
                    with use_shared_ticks(panel_figure.figure):
                        contents = {
                            file_format: export_figure(panel_figure.figure, file_format)
                            for file_format in {"svg", *formats}
                        }
                    svg_panels[name] = page.split_svg(contents["svg"], panel_figure.boxes, name)
                    if report_format == "docx":
                        word_images[name] = word.render_figure_image(panel_figure)
                except Exception as error:
                    self._record_failure(f"The figure {name}", error)
                    continue
                for file_format in formats:
                    (output_directory / FIGURES_DIRECTORY / f"{name}.{file_format}").write_bytes(
                        contents[file_format]
                    )
        content = self._build_content()
        (output_directory / PAGE_FILE_NAME).write_text(
            page.render_page(content, svg_panels), encoding="utf-8"
        )
        if report_format == "docx":
            word.write_document(content, word_images, output_directory / WORD_FILE_NAME)

    def _build_content(self) -> ReportContent:
        posterior = self._posterior
        separation = posterior.prepared_model.priors.separation
        return ReportContent(
            title=self._privacy_filter(
                format_enumeration(
                    [
                        *(name for name, _ in get_outcome_facets(self._context).values()),
                        *(self._context.get_label(event.name) for event in posterior.design.events),
                    ]
                )
            ),
            converged=posterior.converged,
            verdict=self._privacy_filter(posterior.verdict),
            misfits=self.misfits,
            separation=list(map(self._privacy_filter, separation.warnings if separation else ())),
            sections=self._sections,
            methods=self.methods,
            subjects=self._includes_subjects,
            incomplete=bool(self.failures),
        )


def validate_formats(formats: Sequence[str]) -> None:
    if unknown_formats := [file_format for file_format in formats if file_format not in FORMATS]:
        raise ModelError(
            f"There is no format '{unknown_formats[0]}' for figures. Choose from {', '.join(FORMATS)}."
        )
