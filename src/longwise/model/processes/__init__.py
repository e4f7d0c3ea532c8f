"""The registry of latent processes, by the name that formulas use. A new process is one module and one entry."""

from longwise.model.processes.ar1 import AR1Process
from longwise.model.processes.base import LatentProcess
from longwise.model.processes.car1 import CAR1Process
from longwise.model.processes.var1 import VAR1Process

PROCESSES: dict[str, LatentProcess] = {
    process.name: process for process in (AR1Process(), CAR1Process(), VAR1Process())
}

__all__ = ["PROCESSES", "LatentProcess"]
