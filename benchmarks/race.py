"""Compares longwise with its peers, on the same data in the same run.

A peer's script takes JOB DIRECTORY DRAWS SEED and fits one chain on one thread. It writes draws.csv, whose
headers are longwise's parameter labels, and times.json. The same code scores the draws of all tools.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import markdown, tasks
from benchmarks.inputs import write_case
from benchmarks.jobs import JOBS, Job
from benchmarks.measure import ROOT, measure_fit_command, measure_process, measure_task
from benchmarks.options import Options
from benchmarks.targets import get_trial_subject_count, write_trial_case, write_warm_up_case
from longwise.inference.samples import MIN_ESS
from longwise.posterior.summary import LABEL_COLUMNS, summarize_draws

PYTHON_VARIABLE, R_VARIABLE = "LONGWISE_PEERS_PYTHON", "LONGWISE_PEERS_R"
_INTERPRETERS = {
    ".py": (PYTHON_VARIABLE, ".venv-peers", "bin/python"),
    ".R": (R_VARIABLE, ".venv-peers-r", "bin/Rscript"),
}
_EVERYDAY_PEERS = {"JAGS": "jags.R", "MCMCglmm": "mcmcglmm.R", "Bambi with nutpie": "with_bambi.py"}
METHOD = (
    "One chain of {:,} draws for each seed, on one thread. ESS per CPU second counts warm-up, and neither start-up "
    "nor compiling; for longwise it also counts reading, design and the summary. The distance is the largest "
    "difference between a peer's mean and ours, in combined Monte Carlo errors."
)


class Run(NamedTuple):
    seconds: float
    summary: pd.DataFrame  # by label
    seconds_to_min_ess: float = np.nan  # a peer's wall seconds for the whole process, extrapolated to ESS 400


class Score(NamedTuple):
    """A tool's timings and posterior summaries, pooled over seeds."""

    seeds: int
    seconds: float
    mean: pd.Series
    variance: pd.Series
    ess: pd.Series
    tail_ess: float

    @classmethod
    def from_runs(cls, runs: Sequence[Run]) -> Score:
        def sum_column(column: str, power: int = 1) -> pd.Series:
            return sum(run.summary[column] ** power for run in runs)

        run_count, seconds = len(runs), sum(run.seconds for run in runs)
        ess = sum_column("ess_bulk").fillna(0)
        return cls(
            run_count,
            seconds,
            sum_column("mean") / run_count,
            sum_column("mcse", 2) / run_count**2,
            ess,
            sum_column("ess_tail").min(),
        )

    @property
    def speed(self) -> float:
        return self.ess.min() / self.seconds

    def compute_distance(self, reference: Score) -> float:
        labels = self.mean.index  # a label that `reference` lacks raises KeyError
        return (
            abs(self.mean - reference.mean[labels]) / np.sqrt(self.variance + reference.variance[labels])
        ).max()

    def list_cells(self) -> list[object]:
        return [self.seeds, self.seconds, self.tail_ess, self.ess.min(), self.ess.idxmin(), self.speed]


_COLUMNS = "Tool", "Seeds", "CPU s", "Tail ESS", "ESS", "Slowest parameter", "ESS per CPU s", "Distance"


def _score_longwise(options: Options, path: Path, draws: int, warm_up_input: Path) -> Score:
    fit_arguments = [(path, {"seed": seed, "draws": draws}) for seed in options.seeds]
    costs = measure_task(
        options, tasks.prepare_fit, fit_arguments, (warm_up_input, {"seed": options.seed, "draws": 4})
    )
    labels = [
        " ".join(filter(None, label_fields)) for label_fields in costs[0].result[LABEL_COLUMNS].to_numpy()
    ]
    return Score.from_runs([Run(cost.cpu, cost.result.set_axis(labels)) for cost in costs])


def iterate_installed_peers(options: Options, peers: dict[str, str]) -> Iterator[tuple[str, list[Path]]]:
    for name, script in () if options.no_peers else peers.items():
        variable, default_directory, program = _INTERPRETERS[Path(script).suffix]
        interpreter = Path(os.environ.get(variable) or ROOT / default_directory).absolute() / program
        if interpreter.exists():
            yield name, [interpreter, ROOT / "benchmarks/peers" / script]
        else:
            markdown.print_paragraph(
                f"{name} is skipped: run `make bench-peers`, or name its environment in {variable}."
            )


def _run_peer(peer_command: list[Path], job: str, directory: Path, draws: int, seed: int) -> Run:
    process_cost = measure_process([*peer_command, job, directory, draws, seed])
    values, times = (
        pd.read_csv(directory / "draws.csv"),
        json.loads((directory / "times.json").read_text(encoding="utf-8")),
    )
    summary = summarize_draws(values.to_numpy()[None]).set_axis(values.columns)
    excess_seconds = times["sampling"] * (1 - MIN_ESS / summary["ess_bulk"].min(skipna=False))
    return Run(times["warm_up"] + times["sampling"], summary, process_cost.wall - excess_seconds)


def benchmark_trial(options: Options) -> None:
    draws, size = options.draws or options.select_size(1_000, 20), get_trial_subject_count(options)
    markdown.print_heading(f"The trial, {size} subjects", METHOD.format(draws))
    peers = dict(iterate_installed_peers(options, {"PyMC with nutpie, tuned": "trial_pymc.py"}))
    path = write_trial_case(options, size)
    longwise_score = _score_longwise(options, path, draws, write_warm_up_case(options))
    markdown.print_table_header(*_COLUMNS)
    markdown.print_row("longwise", *longwise_score.list_cells(), "")
    for name, peer_command in peers.items():
        peer_score = Score.from_runs([_run_peer(peer_command, "trial", path.parent, draws, options.seed)])
        markdown.print_row(name, *peer_score.list_cells(), peer_score.compute_distance(longwise_score))
        markdown.print_target_header()
        markdown.print_lower_target("ESS per CPU s, over PyMC's", longwise_score.speed / peer_score.speed, 50)


def benchmark_job(
    options: Options, name: str, job: Job, peers: dict[str, list[Path]], draws: int, *, min_speed_ratio: float
) -> None:
    data_path = options.data.get(name)
    data = pd.read_csv(data_path) if data_path else job.make_data(np.random.default_rng(options.seed))
    path = write_case(options.make_directory(), job.model, {"data.csv": data})
    path.with_name("parameters.txt").write_text("\n".join(job.parameters) + "\n", encoding="utf-8")
    markdown.print_paragraph(
        f"### {name}\n\n{len(data):,} rows, {'from the given file' if data_path else job.origin}."
    )
    longwise_score, command_costs = (
        _score_longwise(options, path, draws, path),
        [measure_fit_command(options, path, seed=seed) for seed in options.seeds],
    )
    wall, is_converged = (
        median(cost.wall for cost in command_costs),
        not any(cost.result for cost in command_costs),
    )
    markdown.print_table_header(*_COLUMNS, "Process to ESS 400, wall s")
    markdown.print_row(
        "longwise", *longwise_score.list_cells(), "", wall if is_converged else "not converged"
    )
    speeds, wall_times = [], []
    for tool, peer_command in peers.items():
        runs = [_run_peer(peer_command, name, path.parent, draws, seed) for seed in options.seeds]
        peer_score = Score.from_runs(runs)
        speeds.append(peer_score.speed)
        wall_times.append(
            float(np.median(np.nan_to_num([run.seconds_to_min_ess for run in runs], nan=np.inf)))
        )
        markdown.print_row(
            tool, *peer_score.list_cells(), peer_score.compute_distance(longwise_score), wall_times[-1]
        )
    if peers:
        markdown.print_target_header()
        markdown.print_lower_target(
            "ESS per CPU s, over the best peer's", longwise_score.speed / max(speeds), min_speed_ratio
        )
        markdown.print_upper_target(
            "Process to ESS 400, wall s", wall, max(min(wall_times) / 2, 3), valid=is_converged
        )


def benchmark_everyday_jobs(options: Options) -> None:
    draws = options.draws or options.select_size(4_000, 100)
    markdown.print_heading(
        "Everyday jobs",
        f"{METHOD.format(draws)} The whole process is the median over seeds. For longwise it is `longwise fit "
        "--no-report --threads 1`, four chains until converged; for a peer, its one chain with the sampling time "
        "scaled to ESS 400. Bambi fits cd4-ddi without the correlation, and MCMCglmm approximates toenail's model.",
    )
    peers = dict(iterate_installed_peers(options, _EVERYDAY_PEERS))
    for name, job in options.filter_by_name(JOBS):
        benchmark_job(options, name, job, peers, draws, min_speed_ratio=2)


SECTIONS: dict[str, Callable[[Options], None]] = {
    "trial": benchmark_trial,
    "everyday": benchmark_everyday_jobs,
}
