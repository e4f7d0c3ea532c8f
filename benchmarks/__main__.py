"""Prints Markdown tables of timings. Without a section, it runs those of `features`."""

import argparse
import os
import sys
import tempfile
import traceback
from pathlib import Path

from benchmarks import (
    analyses,
    diaries,
    events,
    features,
    gaussian,
    likelihood,
    markdown,
    r_package,
    race,
    release,
    studies,
    targets,
)
from benchmarks.jobs import JOBS
from benchmarks.options import Options
from benchmarks.stopwatch import get_cpu_seconds

GROUPS = {
    "features": features.SECTIONS | analyses.SECTIONS | studies.SECTIONS,
    "targets": likelihood.SECTIONS
    | race.SECTIONS
    | diaries.SECTIONS
    | events.SECTIONS
    | gaussian.SECTIONS
    | targets.SECTIONS
    | r_package.SECTIONS,
    "long": release.LONG_SECTIONS | targets.LONG_SECTIONS,
}
SECTIONS = GROUPS["features"] | GROUPS["targets"] | GROUPS["long"]


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    section_list = "\n".join(f"{group}: {' '.join(sections)}" for group, sections in GROUPS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=f"{section_list}\n\n{race.PYTHON_VARIABLE} and {race.R_VARIABLE} name the peers' environments,\n"
        f"{r_package.R_VARIABLE} the R package's, and {release.RELEASED_VARIABLE} a released command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", default=["features"], help="sections, or groups of them")
    for option, verb in {"--only": "run only", "--exclude": "skip"}.items():
        parser.add_argument(
            option,
            action="append",
            default=[],
            metavar="TEXT",
            help=f"{verb} the jobs with TEXT in their names; repeatable",
        )
    parser.add_argument("--seed", type=int, default=1, help="for the data and the fits")
    parser.add_argument("--repeats", type=int, default=3, help="seeds in a race (PyMC's trial has one)")
    parser.add_argument(
        "--draws", type=int, help="in a race; default 1,000 for the trial and 4,000 for the rest"
    )
    parser.add_argument(
        "--data", action="append", default=[], metavar="JOB=DIRECTORY", help="a job's data.csv"
    )
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument(
        "--all-released",
        action="store_true",
        help="in `release`: also run the released version on the largest inputs",
    )
    parser.add_argument(
        "--tiny", action="store_true", help="smoke test with tiny inputs; timings are not meaningful"
    )
    parsed = parser.parse_args(arguments)
    parsed.sections = [section for name in parsed.sections for section in GROUPS.get(name, [name])]
    if unknown := [name for name in parsed.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}. Choose from\n{section_list}")
    parsed.data = {
        job: Path(directory) / "data.csv"
        for job, _, directory in (assignment.partition("=") for assignment in parsed.data)
    }
    job_names = [*JOBS, *diaries.JOBS, *events.JOBS]
    if not all(job in job_names and path.is_file() for job, path in parsed.data.items()):
        parser.error(f"--data takes one of {', '.join(job_names)}, then =, then a directory with a data.csv")
    if parsed.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return parsed


def main(arguments: list[str]) -> int:
    parsed, failed_sections = vars(parse_arguments(arguments)), []
    sections = parsed.pop("sections")
    # Child processes inherit these variables.
    libraries = "OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON"
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in libraries})
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
    markdown.print_paragraph(markdown.describe_environment(arguments))
    with tempfile.TemporaryDirectory(prefix="longwise-benchmarks-") as scratch_directory:
        options = Options(Path(scratch_directory), **parsed)
        for name in sections:
            start_seconds = get_cpu_seconds()
            try:
                SECTIONS[name](options)
            except Exception:  # a failure must not prevent the remaining sections from running
                traceback.print_exc()
                failed_sections.append(name)
            print(f"{name}: {get_cpu_seconds() - start_seconds:.0f} CPU s", file=sys.stderr)
    if failed_sections:
        markdown.print_paragraph(f"These sections failed: {', '.join(failed_sections)}.")
    return int(bool(failed_sections))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
