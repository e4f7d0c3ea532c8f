"""Write a report to an output directory, with or without a stored fit."""

import os
import warnings
from collections.abc import Sequence

from threadpoolctl import threadpool_limits

from longwise.posterior.result import Posterior
from longwise.storage.output_directory import OutputDirectory, lock_output_directory


def publish_report(
    posterior: Posterior,
    output_directory: OutputDirectory,
    *,
    subjects: bool = False,
    figures: Sequence[str] = ("svg",),
    report_format: str = "html",
) -> bool:
    """Write the report and return whether it is complete.

    Every file of an earlier report is removed, since it may have named participants.
    """
    from longwise.report.document import FIGURES_DIRECTORY, TABLES_DIRECTORY, WORD_FILE_NAME, Report

    with (
        threadpool_limits(1),
        output_directory.publish_results(
            amend=True, replacing=(TABLES_DIRECTORY, FIGURES_DIRECTORY, WORD_FILE_NAME)
        ) as staging_directory,
    ):
        report = Report(posterior, subjects=subjects)
        report.write(staging_directory, figures, report_format)
    for failure in report.failures:
        warnings.warn(f"The report is incomplete. {failure}", stacklevel=2)
    return not report.failures


def add_report(posterior: Posterior, output_directory: OutputDirectory) -> None:
    """Add a report to a fit that is already published. A failure only warns, so it cannot lose the fit."""
    status_message = f"The fit is saved in {output_directory.path}, but has no report"
    advice = f"To try again, run: longwise report {output_directory.path}"
    try:
        publish_report(posterior, output_directory)
    except KeyboardInterrupt:
        warnings.warn(f"{status_message}, and there is nothing to resume. {advice}", stacklevel=2)
        raise
    except Exception as error:
        warnings.warn(f"{status_message} ({type(error).__name__}: {error}). {advice}", stacklevel=2)


def save_report(
    posterior: Posterior,
    path: str | os.PathLike[str],
    *,
    subjects: bool,
    figures: Sequence[str] | str,
    overwrite: bool,
    report_format: str = "html",
) -> bool:
    """Lock the directory `path`, write the report there, and return whether it is complete."""
    with lock_output_directory(path, overwrite=overwrite, resumable=False) as output_directory:
        formats = [figures] if isinstance(figures, str) else figures
        return publish_report(
            posterior, output_directory, subjects=subjects, figures=formats, report_format=report_format
        )
