"""A package imports only from those before it, and no modules form an import cycle."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy.sparse.csgraph import connected_components

import longwise

LAYERS = [
    *(
        "errors",
        "arrays",
        "blas",
        "limits",
        "compiled",
        "model.processes",
        "formula",
        "families",
        "priors",
        "spec",
        "tables",
        "model",
    ),
    *("design", "simulation", "examples", "storage", "inference", "posterior", "derived", "tasks"),
    *("evaluation", "studies", "report", "api", "rbridge", "cli"),
]
SOURCE_ROOT = Path(longwise.__file__).parent
MODULES = {
    ".".join(path.relative_to(SOURCE_ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE_ROOT.rglob("*.py")
    if path != SOURCE_ROOT / "__init__.py"
}


def get_layer(module):
    """A subpackage that `LAYERS` names is a layer of its own."""
    parts = module.split(".")
    return subpackage if (subpackage := ".".join(parts[1:3])) in LAYERS else parts[1]


def list_imported_names(path):
    """Imports inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_modules(module):
    names = list_imported_names(MODULES[module])
    return {name if name in MODULES else name.rpartition(".")[0] for name in names} & MODULES.keys()


def find_cycles(imports):
    """Return the strongly connected components of the import graph that have more than one module."""
    names = sorted(imports)
    adjacency = np.array([[target in imports[source] for target in names] for source in names])
    component_count, labels = connected_components(adjacency, connection="strong")
    components = [np.array(names)[labels == label].tolist() for label in range(component_count)]
    return [component for component in components if len(component) > 1]


def test_every_package_has_a_layer():
    assert {get_layer(module) for module in MODULES} == set(LAYERS)


def test_package_imports_only_from_earlier_layers():
    violations = [
        f"{module} imports {imported}"
        for module in MODULES
        for imported in list_imported_modules(module)
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
    ]
    assert not violations


def test_cycle_search_finds_an_indirect_cycle():
    assert find_cycles({"a": {"b"}, "b": {"c"}, "c": {"a"}, "d": {"a"}}) == [["a", "b", "c"]]


def test_modules_form_no_import_cycle():
    cycles = find_cycles({module: list_imported_modules(module) for module in MODULES})
    assert not cycles, "\n\n".join(" ".join(cycle) for cycle in cycles)


def test_only_compiled_package_imports_numba():
    importers = {
        get_layer(module)
        for module, path in MODULES.items()
        if any(name.split(".")[0] in ("numba", "llvmlite") for name in list_imported_names(path))
    }
    assert importers == {"compiled"}


def test_no_two_classes_share_a_name():
    names = [
        node.name
        for path in MODULES.values()
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    assert not {name for name in names if names.count(name) > 1}


def test_no_public_name_is_also_a_package():
    assert not set(longwise.__all__) & set(LAYERS)
    assert all(callable(getattr(longwise, name)) for name in longwise.__all__)


def test_command_starts_without_numerical_libraries():
    script = "import sys, longwise.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "pandas", "numba", "pydantic"} & set(loaded.split())
