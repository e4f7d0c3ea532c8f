"""A second process fills the cache during a first fit."""

import pkgutil
import subprocess
import sys

import pytest
from design_helpers import make_design
from small_studies import simulate_growth_data

from longwise.compiled import background, replay
from longwise.compiled.cache import CompiledFunction
from longwise.inference.precompile import SAMPLER_FUNCTIONS, list_background_functions


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_background_functions_exist(family):
    design = make_design("count ~ 1 + (1 | id)", simulate_growth_data(), family=family)
    functions = list(map(pkgutil.resolve_name, list_background_functions(design)))
    assert {type(function) for function in functions} == {CompiledFunction}


def test_background_process_stores_machine_code_under_the_same_digest(tmp_path, monkeypatch):
    name = "longwise.inference.hmc.integrator:copy_state"
    monkeypatch.setenv("LONGWISE_CACHE", str(tmp_path))
    subprocess.run(
        [sys.executable, "-P", "-m", "longwise.compiled.background"], input=f"{name}\n", text=True, check=True
    )
    assert any((tmp_path / pkgutil.resolve_name(name).digest).rglob("*.o"))


def test_nested_contexts_share_one_process_that_exits_when_done(tmp_path, monkeypatch):
    names = "longwise.inference.hmc.integrator:copy_state", "longwise.compiled.replay:run_backward"
    monkeypatch.setenv("LONGWISE_CACHE", str(tmp_path))
    missing_function = CompiledFunction(replay.run_forward._function)
    with background.use_background_compiler(names[:1]):
        process = background._COMPILER._process
        with background.compile_in_background(names[1:]):
            assert missing_function.address
        assert process.wait(timeout=300) == 0
    expected_digests = {function.digest for function in (missing_function, *map(pkgutil.resolve_name, names))}
    assert {path.parent.name for path in tmp_path.glob("*/function.o")} == expected_digests
    with background.use_background_compiler(names):
        assert background._COMPILER._process is None


def test_background_process_is_killed_when_the_context_exits(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGWISE_CACHE", str(tmp_path))
    with background.use_background_compiler(SAMPLER_FUNCTIONS):
        process = background._COMPILER._process
    assert process.returncode not in (None, 0)
