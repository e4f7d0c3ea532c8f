"""Runs the jobs that were slowest in version 0.2.0 with this version and a released one, and checks their targets."""

import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import gaussian, inputs, markdown, studies
from benchmarks.calls import Call, FitDiagnostics
from benchmarks.inputs import make_model, make_visits, write_case
from benchmarks.jobs import JOBS as EVERYDAY_JOBS
from benchmarks.measure import (
    CURRENT_INSTALLATION,
    Cost,
    Installation,
    make_fit_call,
    measure_command,
    measure_python_calls,
    measure_without_compilation,
)
from benchmarks.options import Options

RELEASED_VARIABLE = "LONGWISE_RELEASED_COMMAND"
_TRIAL_SUBJECT_COUNT = 936
_REPLICATE_COUNTS = 2, 62
_METHOD = (
    "Both versions run the same input with default settings, on one thread and with compiled code in the cache. A "
    "fit runs until converged, and is a whole `longwise fit --no-report` unless its name says otherwise. A report "
    "or prediction uses that version's own fit of the trial. A study's time for each replicate is the difference "
    f"between {_REPLICATE_COUNTS[1]} and {_REPLICATE_COUNTS[0]} replicates of 200 subjects, over their number. "
    "A first fit has an empty cache and all cores, and its time is wall time. Jobs of a few seconds are medians "
    "over the seeds."
)


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    is_converged: bool
    ess: tuple[float, ...] = ()  # of a fit: the bulk and the tail ESS
    output_directory: Path | None = None


class Job(NamedTuple):
    """A measurement, and the upper bounds that are its targets."""

    measure: Callable[[Options, Installation], Measurement]
    max_fraction: float | None = None  # of the released version's time
    max_seconds: float | None = None
    max_megabytes: float | None = None
    max_multiple: tuple[float, str] | None = None  # of the time of the named job
    is_repeated: bool = False  # for each seed
    is_slow_in_release: bool = False  # the released version runs it only with `--all-released`


def _run_command(
    options: Options, installation: Installation, call: Call, *, has_empty_cache: bool = False
) -> Measurement:
    directories: list[Path] = []

    def measure() -> list[Cost]:
        directories.append(options.make_directory())
        variables = {"LONGWISE_CACHE": str(options.make_directory())} if has_empty_cache else None
        arguments = call.build_command_arguments(directories[-1])
        return [measure_command(*arguments, variables=variables, installation=installation)]

    (cost,) = measure_without_compilation(options, measure)
    ess: tuple[float, ...] = ()
    if call.function == "fit":
        diagnostics = FitDiagnostics.from_summary(
            pd.read_csv(directories[-1] / "summary.csv"), not cost.result
        )
        ess = diagnostics.bulk_ess, diagnostics.tail_ess
    return Measurement(
        cost.wall if has_empty_cache else cost.cpu, cost.megabytes, not cost.result, ess, directories[-1]
    )


def _fit_after_warm_up(
    options: Options, installation: Installation, path: Path, warm_up_path: Path
) -> Measurement:
    if not options.tiny:
        call = make_fit_call(options, warm_up_path, chains=1, draws=4)
        measure_command(*call.build_command_arguments(options.make_directory()), installation=installation)
    return _run_command(options, installation, make_fit_call(options, path))


def _fit_in_process(
    options: Options, installation: Installation, path: Path, warm_up_path: Path
) -> Measurement:
    calls = [make_fit_call(options, model_path) for model_path in (warm_up_path, path)]
    cost = measure_python_calls(options, calls, installation)[-1]
    return Measurement(
        cost.cpu, cost.megabytes, cost.result.is_converged, (cost.result.bulk_ess, cost.result.tail_ess)
    )


@cache
def _write_trial(options: Options, subject_count: int) -> Path:
    case = inputs.simulate_trial_case(options.select_size(subject_count, 60), options.seed, requests=True)
    return write_case(options.make_directory(), *case)


@cache
def _fit_trial(subject_count: int, options: Options, installation: Installation) -> Measurement:
    return _fit_after_warm_up(
        options, installation, _write_trial(options, subject_count), _write_trial(options, 150)
    )


def _analyse_trial(call: Call, options: Options, installation: Installation) -> Measurement:
    fit_directory = _fit_trial(_TRIAL_SUBJECT_COUNT, options, installation).output_directory
    return _run_command(options, installation, replace(call, fit_directory=fit_directory))


def _fit_gaussian(
    simulate: gaussian.Simulator,
    size: int,
    options: Options,
    installation: Installation,
    *,
    is_in_process: bool = False,
) -> Measurement:
    path, warm_up_path = (
        gaussian.write_gaussian_case(options, simulate, case_size)
        for case_size in (options.select_size(size, 6), 6)
    )
    return (_fit_in_process if is_in_process else _fit_after_warm_up)(
        options, installation, path, warm_up_path
    )


def _fit_censored_counts(family: str, options: Options, installation: Installation) -> Measurement:
    def write_counts(subject_count: int) -> Path:
        rng, data = np.random.default_rng(options.seed), make_visits(subject_count, 5)
        eta = 2 + 0.1 * data["time"] + rng.normal(0, 0.7, subject_count)[data["id"]]
        data["y"] = inputs.OUTCOME_SAMPLERS[family](rng, eta.to_numpy())
        model = make_model("y ~ time + (1 | id)", family, censor_above=20)
        return write_case(options.make_directory(), model, {"data.csv": data})

    return _fit_in_process(
        options, installation, write_counts(options.select_size(300, 20)), write_counts(20)
    )


def _run_power_study(family: str, options: Options, installation: Installation) -> Measurement:
    counts = _REPLICATE_COUNTS[0], options.select_size(_REPLICATE_COUNTS[1], 4)
    make_call = partial(
        studies.make_study_call,
        "power",
        studies.make_power_study(family),
        options,
        options.select_size(200, 30),
    )
    short_run, long_run = (
        _run_command(options, installation, make_call(replicates=count)) for count in counts
    )
    return long_run._replace(seconds=(long_run.seconds - short_run.seconds) / (counts[1] - counts[0]))


def _write_epil(options: Options) -> Path:
    job = EVERYDAY_JOBS["epil"]
    return write_case(
        options.make_directory(), job.model, {"data.csv": job.make_data(np.random.default_rng(options.seed))}
    )


def _fit_epil_with_report(options: Options, installation: Installation) -> Measurement:
    return _run_command(options, installation, make_fit_call(options, _write_epil(options), report=None))


def _run_first_fit(options: Options, installation: Installation) -> Measurement:
    call = make_fit_call(options, _write_epil(options), threads=None)
    return _run_command(options, installation, call, has_empty_cache=True)


_TRIAL, _SHORT_SERIES = "trial, 936 subjects", "long series, 20 subjects at 500 times, in a running process"
_fit_long_series = partial(_fit_gaussian, gaussian.simulate_long_series, is_in_process=True)
JOBS = {
    "epil with its report": Job(_fit_epil_with_report, max_fraction=2 / 2.9, is_repeated=True),
    "first fit, epil": Job(_run_first_fit, max_seconds=8),
    "two series with ar1, 200 subjects at 14 times": Job(
        partial(_fit_gaussian, gaussian.simulate_two_series, 200), max_fraction=0.2
    ),
    "200 coefficients, 4,000 rows": Job(
        partial(_fit_gaussian, gaussian.simulate_many_coefficients, 200), max_fraction=0.2
    ),
    "30 outcomes, 150 subjects": Job(
        partial(_fit_gaussian, gaussian.simulate_many_outcomes, 30), max_fraction=0.2
    ),
    _SHORT_SERIES: Job(partial(_fit_long_series, 500), is_repeated=True, is_slow_in_release=True),
    "long series, 20 subjects at 5,000 times, in a running process": Job(
        partial(_fit_long_series, 5_000),
        max_multiple=(12, _SHORT_SERIES),
        is_repeated=True,
        is_slow_in_release=True,
    ),
    **{
        f"censored counts, {family}, 1,500 rows, in a running process": Job(
            partial(_fit_censored_counts, family), max_fraction=1 / 3, is_repeated=True
        )
        for family in ("poisson", "negative_binomial")
    },
    **{
        f"power, {family}, for each replicate": Job(partial(_run_power_study, family), max_fraction=0.2)
        for family in ("gaussian", "negative_binomial")
    },
    _TRIAL: Job(partial(_fit_trial, _TRIAL_SUBJECT_COUNT), max_fraction=0.5, max_megabytes=1_000),
    "trial's report": Job(partial(_analyse_trial, Call("save_report")), max_fraction=1 / 3),
    "trial's prediction of 936 new subjects": Job(
        partial(_analyse_trial, Call("predict", keywords={"kind": "draw", "subjects": "new"})),
        max_fraction=1 / 3,
    ),
    "largest design, 2,000 covariates, 40,000 rows": Job(
        partial(_fit_gaussian, gaussian.simulate_many_coefficients, 2_000),
        max_seconds=600,
        is_slow_in_release=True,
    ),
    "largest trial, 9,360 subjects": Job(
        partial(_fit_trial, 10 * _TRIAL_SUBJECT_COUNT),
        max_multiple=(13, _TRIAL),
        max_megabytes=2_000,
        is_slow_in_release=True,
    ),
}


def _get_released_installation() -> Installation | None:
    """Return the executables in the environment of the command that `RELEASED_VARIABLE` names."""
    if not (command := os.environ.get(RELEASED_VARIABLE)):
        return None
    path = Path(command).absolute()
    if not path.is_file():
        raise FileNotFoundError(
            f"{RELEASED_VARIABLE} must be the path of a longwise command, not {command!r}."
        )
    return Installation(path, path.with_name("python"))


def _measure_job(options: Options, job: Job, installations: list[Installation]) -> list[Measurement]:
    """Return each installation's measurement with the median time. The installations alternate within a seed."""
    seed_options = [replace(options, seed=seed) for seed in options.seeds] if job.is_repeated else [options]
    runs = [
        [job.measure(run_options, installation) for installation in installations]
        for run_options in seed_options
    ]
    return [
        sorted(measurements)[len(runs) // 2]._replace(
            seconds=median(measurement.seconds for measurement in measurements),
            is_converged=all(measurement.is_converged for measurement in measurements),
        )
        for measurements in zip(*runs, strict=True)
    ]


def _print_targets(name: str, results: Mapping[str, list[Measurement]]) -> None:
    job, (current, *released) = JOBS[name], results[name]
    print_target = partial(markdown.print_upper_target, valid=current.is_converged)
    if job.max_fraction and released:
        print_target(f"{name}: fraction", current.seconds / released[0].seconds, job.max_fraction)
    if job.max_seconds:
        print_target(f"{name}: seconds", current.seconds, job.max_seconds)
    if job.max_multiple and job.max_multiple[1] in results:
        bound, base_name = job.max_multiple
        print_target(
            f"{name}: multiple of the smaller input", current.seconds / results[base_name][0].seconds, bound
        )
    if job.max_megabytes:
        print_target(f"{name}: MB", current.megabytes, job.max_megabytes)


def _list_cells(measurement: Measurement) -> list[object]:
    seconds = markdown.format_number(measurement.seconds) + ", **not converged**" * (
        not measurement.is_converged
    )
    return [seconds, measurement.megabytes, markdown.format_numbers(measurement.ess)]


def benchmark_release(options: Options) -> None:
    markdown.print_heading("Against a released version", _METHOD)
    if not (released := _get_released_installation()):
        markdown.print_paragraph(f"The released version is skipped: name its command in {RELEASED_VARIABLE}.")
    markdown.print_table_header(
        "Job", "Seconds", "MB", "Bulk / tail ESS", "Released, seconds", "Released, MB", "Released, ESS"
    )
    results, failed_names = {}, []
    for name, job in options.filter_by_name(JOBS):
        installations = [CURRENT_INSTALLATION]
        if released and (options.all_released or not job.is_slow_in_release):
            installations.append(released)
        try:
            results[name] = current, *others = _measure_job(options, job, installations)
        except RuntimeError:  # a failed process must not prevent the remaining jobs from running
            traceback.print_exc()
            failed_names.append(name)
            continue
        markdown.print_row(name, *_list_cells(current), *(_list_cells(*others) if others else ["", "", ""]))
    markdown.print_target_header()
    for name in results:
        _print_targets(name, results)
    if failed_names:
        raise RuntimeError(f"These jobs failed: {'; '.join(failed_names)}.")


LONG_SECTIONS: dict[str, Callable[[Options], None]] = {"release": benchmark_release}
