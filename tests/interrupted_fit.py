"""`python interrupted_fit.py PHASE FAILURE fit ...` runs the command and injects that failure in that phase.

The injection point is a call count, so it does not depend on the machine's load. The checkpoint interval is
0, so that a short fit writes checkpoints.
"""

import os
import resource
import signal
import sys
from itertools import count
from pathlib import Path

from longwise.cli import main
from longwise.inference import run
from longwise.inference.chain_runner import ChainRunner
from longwise.inference.chains import ModelChain
from longwise.inference.hmc import kernel
from longwise.posterior import netcdf

STEPS_PER_TIME_SLICE = 20
# The patched object, its function's name, and the number of the call that the failure precedes.
PHASES = {
    "warm-up": (ModelChain, "run_warm_up_step", 110),
    "sampling": (ModelChain, "draw_samples", 130),
    "writing": (netcdf, "write_posterior", 1),
    "moving": (Path, "rename", 3),
}
FAILURES = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT),
    # A file size limit of 2 kB simulates a full disk.
    "full disk": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)),
}


def _inject_failure(phase, failure):
    target, name, failing_call = PHASES[phase]
    original, call_counter = getattr(target, name), count(1)

    def call_with_failure(*arguments):
        if next(call_counter) == failing_call:
            FAILURES[failure]()
        return original(*arguments)

    setattr(target, name, call_with_failure)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    kernel._MAX_BATCH_SIZE = 1
    run._CHECKPOINT_SECONDS = run._CHECKPOINT_FRACTION = 0
    advance, ticks = ChainRunner.advance, count()
    sys.modules[ChainRunner.__module__].time = type("Clock", (), {"monotonic": lambda: next(ticks)})
    ChainRunner.advance = lambda self, draws, _: advance(self, draws, STEPS_PER_TIME_SLICE)


if __name__ == "__main__":
    _inject_failure(sys.argv.pop(1), sys.argv.pop(1))
    main()
