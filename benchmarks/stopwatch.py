"""Runs a command, and prints its exit status, CPU seconds, wall seconds and peak bytes as JSON.

A process inherits its parent's peak memory, so the measured command is started from this small process.
"""

import json
import subprocess
import sys
import time

if sys.platform == "win32":
    import ctypes
    from functools import cache

    # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION and JOBOBJECT_EXTENDED_LIMIT_INFORMATION: class, 64-bit words.
    _ACCOUNTING, _LIMITS = (1, 6), (9, 18)
    _PEAK_PROCESS_MEMORY_INDEX = 16
    _TICKS_PER_SECOND = 1e7
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateJobObjectW.restype = _kernel.GetCurrentProcess.restype = ctypes.c_void_p

    @cache
    def _create_job() -> ctypes.c_void_p:
        """Put this process in a job object, which accounts for it and for its later children."""
        job = ctypes.c_void_p(_kernel.CreateJobObjectW(None, None))
        if not _kernel.AssignProcessToJobObject(job, ctypes.c_void_p(_kernel.GetCurrentProcess())):
            raise ctypes.WinError(ctypes.get_last_error())
        return job

    def _query_job(information_class: int, word_count: int) -> list[int]:
        words = (ctypes.c_int64 * word_count)()
        if not _kernel.QueryInformationJobObject(
            _create_job(), information_class, words, 8 * word_count, None
        ):
            raise ctypes.WinError(ctypes.get_last_error())
        return list(words)

    def get_cpu_seconds() -> float:
        return sum(_query_job(*_ACCOUNTING)[:2]) / _TICKS_PER_SECOND

    def get_peak_bytes(*, include_self: bool = True) -> int:
        """Return the largest peak in the job, which includes this process whatever `include_self` is."""
        return _query_job(*_LIMITS)[_PEAK_PROCESS_MEMORY_INDEX]

else:
    import resource

    def get_cpu_seconds() -> float:
        """Return the CPU time of this process and its terminated children."""
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    def get_peak_bytes(*, include_self: bool = True) -> int:
        """Return the largest peak memory among the terminated children and, with `include_self`, this process."""
        scopes = [resource.RUSAGE_CHILDREN, *[resource.RUSAGE_SELF] * include_self]
        return max(resource.getrusage(scope).ru_maxrss for scope in scopes) * (
            1 if sys.platform == "darwin" else 1024
        )


if __name__ == "__main__":
    start_cpu, start_time = get_cpu_seconds(), time.perf_counter()
    status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=False).returncode
    wall = time.perf_counter() - start_time
    print(json.dumps([status, get_cpu_seconds() - start_cpu, wall, get_peak_bytes(include_self=False)]))
