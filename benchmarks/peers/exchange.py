"""Shared by the Python scripts: the arguments JOB DIRECTORY DRAWS SEED, the CPU clock, and the files for race.py."""

import json
import os
import sys
from pathlib import Path

import pandas as pd


def parse_arguments():
    job, directory, draws, seed = sys.argv[1:]
    return job, Path(directory), int(draws), int(seed)


def get_cpu_seconds():
    """Return the CPU time of this process and its children, such as compilers."""
    return sum(os.times()[:4])


def write_results(directory, values, labels, warm_up, sampling):
    pd.DataFrame(values, columns=labels).to_csv(directory / "draws.csv", index=False)
    (directory / "times.json").write_text(
        json.dumps({"warm_up": warm_up, "sampling": sampling}), encoding="utf-8"
    )
