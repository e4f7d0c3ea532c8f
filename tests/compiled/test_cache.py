"""Tests of the machine code cache: invalidation, pruning, and recovery from file system errors."""

import errno
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from llvmlite import binding
from small_studies import run_short_fit, write_study

import longwise
from longwise.compiled import cache, digest, linker
from longwise.compiled.pruning import MAX_UNUSED_SECONDS
from longwise.families import poisson

PACKAGE_DIRECTORY = Path(longwise.__file__).parent
MODULE_SOURCES = {
    "constants.py": "import numpy as np\nSCALE = 2.0\nOFFSET = 100.0\nTABLE = np.array([0.0, 1.0])\nUNUSED = 1\n",
    "inner.py": """
import constants
from constants import SCALE, TABLE
from longwise.compiled.cache import kernel
from longwise.compiled.memory import Struct

class Pair(Struct):
    first: float; second: float

def make_adder(amount):
    @kernel
    def add_amount(x):
        return x + amount
    return add_amount

add_amount = make_adder(10.0)

@kernel
def transform_value(x):
    return add_amount(x * SCALE) + constants.OFFSET + TABLE[1]
""",
    "main.py": """
from inner import Pair, transform_value
from longwise.compiled.cache import CompiledFunction

@CompiledFunction
def transform_first(pair: Pair) -> float:
    return transform_value(pair.first)

print(transform_first.digest, transform_first(Pair(first=3.0, second=5.0)))
""",
}


def run_modules(directory, old="", new=""):
    """Return the digest and the result in a new process, with `old` replaced by `new` in the sources."""
    for name, source in MODULE_SOURCES.items():
        (directory / name).write_text(source.replace(old, new), encoding="utf-8")
    environment = os.environ | {"LONGWISE_CACHE": str(directory / "cache")}
    output = subprocess.check_output(
        [sys.executable, "-B", directory / "main.py"], env=environment, text=True
    )
    return output.split()[0], float(output.split()[1])


@pytest.fixture(scope="module")
def baseline_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("modules")
    return directory, run_modules(directory)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("SCALE = 2.0", "SCALE = 4.0", 123),
        ("OFFSET = 100.0", "OFFSET = 200.0", 217),
        ("[0.0, 1.0]", "[0.0, 2.0]", 118),
        ("make_adder(10.0)", "make_adder(20.0)", 127),
        ("x + amount", "x - amount", 97),
        ("first: float; second: float", "second: float; first: float", 117),
    ],
)
def test_edit_to_a_dependency_is_recompiled(baseline_run, old, new, expected):
    directory, (original_digest, _) = baseline_run
    new_digest, result = run_modules(directory, old, new)
    assert result == expected
    assert new_digest != original_digest


@pytest.mark.parametrize(
    ("old", "new"), [("UNUSED = 1", "UNUSED = 2"), ("@CompiledFunction", "# A comment.\n@CompiledFunction")]
)
def test_unrelated_edit_reuses_the_machine_code(baseline_run, old, new):
    directory, (original_digest, _) = baseline_run
    files = {path: path.stat().st_mtime_ns for path in directory.rglob("*.o")}
    assert run_modules(directory, old, new) == (original_digest, 117)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*.o")} == files


PRINT_DIGESTS_SCRIPT = """
import gc, importlib, pkgutil, longwise
from longwise.compiled.cache import CompiledFunction
for package in "compiled", "families", "inference", "posterior":
    for module in pkgutil.walk_packages([f"{longwise.__path__[0]}/{package}"], f"longwise.{package}."):
        importlib.import_module(module.name)
print(*sorted(item.digest for item in gc.get_objects() if type(item) is CompiledFunction))
"""


def test_every_digest_is_the_same_in_another_process():
    first_digests, second_digests = (
        subprocess.check_output([sys.executable, "-c", PRINT_DIGESTS_SCRIPT]).split() for _ in range(2)
    )
    assert len(first_digests) >= 10
    assert first_digests == second_digests


def test_digest_covers_every_module_that_imports_numba():
    """The digest covers intrinsics and overloads only through the source of `compiled`, so no other may define one."""
    import_pattern = re.compile(rb"^\s*(from|import) (numba|llvmlite)\b", re.MULTILINE)
    importers = [path for path in PACKAGE_DIRECTORY.rglob("*.py") if import_pattern.search(path.read_bytes())]
    assert {path.parent for path in importers} == {
        PACKAGE_DIRECTORY / "compiled",
        PACKAGE_DIRECTORY / "compiled/codegen",
    }
    assert not [path for path in importers if path.read_bytes() not in digest._COMPILER_SOURCES]


def test_digest_depends_on_the_cpu_features(monkeypatch):
    *target, features = digest.get_cpu_description()
    original_digest = poisson.PoissonFamily.kernel.digest
    monkeypatch.setattr(digest, "get_cpu_description", lambda: (*target, f"{features},+other"))
    assert poisson.PoissonFamily.kernel.digest != original_digest


def test_only_unused_digests_are_pruned(check_recompilation, tmp_path):
    assert check_recompilation()
    active_directory = next(tmp_path.iterdir())
    files = [
        "a" * 20 + "/f.nbc",
        "a" * 20 + "-single/x/f.nbi",
        "d" * 20 + "/function.o",
        "b" * 20 + "/notes.txt",
        "data/f.nbc",
        "c" * 20 + "/f.nbc",
    ]
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    expired_time = time.time() - MAX_UNUSED_SECONDS - 60
    for path in tmp_path.rglob("*"):
        if path.name != "c" * 20:
            os.utime(path, (expired_time, expired_time))
    assert not check_recompilation()
    for path in active_directory.iterdir():  # as on a file system that does not record access times
        os.utime(path, (expired_time, expired_time))
    cache.prune_cache(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {active_directory.name, "b" * 20, "c" * 20, "data"}


@pytest.fixture
def check_recompilation(tmp_path, monkeypatch):
    """Return a function that loads a kernel from the cache in `tmp_path`, and returns whether it was compiled."""
    monkeypatch.setenv("LONGWISE_CACHE", str(tmp_path))

    def load_function():
        compile_events = []
        with cache.register_compile_callback(lambda: compile_events.append(True)):
            assert cache.CompiledFunction(poisson.PoissonFamily.kernel._function).address
        return bool(compile_events)

    return load_function


@pytest.mark.parametrize("kept_byte_count", [0, 100, -1])
def test_truncated_cache_file_is_recompiled(kept_byte_count, check_recompilation, tmp_path):
    assert check_recompilation()
    path = next(tmp_path.rglob("*.o"))
    path.write_bytes(path.read_bytes()[:kept_byte_count])
    assert [check_recompilation() for _ in range(2)] == [True, False]


def test_cached_code_with_an_undefined_symbol_is_recompiled(check_recompilation, tmp_path):
    assert check_recompilation()
    module = binding.parse_assembly(f"""
        declare double @undefined_function()
        define double @{linker.ENTRY_SYMBOL}() {{
            %result = call double @undefined_function()
            ret double %result
        }}""")
    cache._write_object_code(next(tmp_path.iterdir()), linker.get_target_machine().emit_object(module))
    assert [check_recompilation() for _ in range(2)] == [True, False]


def test_full_disk_falls_back_to_uncached_compilation(check_recompilation, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    assert [check_recompilation() for _ in range(2)] == [True, True]


def test_cold_and_warm_caches_give_identical_summaries(tmp_path):
    """Also checks that only the cold run prints the compilation message, and that no slow module is imported."""
    model = write_study(tmp_path)
    script = (
        "import atexit, sys, longwise.cli; atexit.register(lambda: print(*sys.modules)); longwise.cli.main()"
    )
    options = ["--seed", "1", "--chains", "2", "--draws", "50", "--no-report"]
    runs = [
        subprocess.run(
            [sys.executable, "-c", script, "fit", model, "--out", tmp_path / name, *options],
            env=os.environ | {"LONGWISE_CACHE": str(tmp_path / "cache")},
            capture_output=True,
            text=True,
        )
        for name in ("cold", "warm")
    ]
    assert [run.stderr.count("Compiling") for run in runs] == [1, 0]
    run_short_fit(model, out=tmp_path / "default")
    assert len({(tmp_path / name / "summary.csv").read_bytes() for name in ("cold", "warm", "default")}) == 1
    slow_modules = {
        "numba",
        "scipy.stats",
        "scipy.optimize",
        "matplotlib",
        "arviz_stats",
        "pyreadstat",
        "python_calamine",
    }
    assert not slow_modules & set(runs[1].stdout.split())
