"""`help` and `inspect.signature` work although some annotations are imported only for type checkers."""

import inspect
import pydoc
from importlib import import_module
from pathlib import Path

import pytest

import longwise

PACKAGE = Path(longwise.__file__).parent
MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("[a-z]*.py"))
    if "if TYPE_CHECKING:" in path.read_text(encoding="utf-8")
]


def list_methods(value):
    members = (getattr(member, "fget", member) for _, member in inspect.getmembers_static(value))
    return list(filter(inspect.isfunction, members))


@pytest.mark.parametrize("name", longwise.__all__)
def test_public_object_has_help_and_signatures(name):
    value = getattr(longwise, name)
    assert name in pydoc.render_doc(value)
    for function in list_methods(value) if inspect.isclass(value) else [value]:
        inspect.signature(function)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_methods_of_result_classes_have_signatures(module_name):
    for _, value in inspect.getmembers(import_module(module_name), inspect.isclass):
        if value.__module__ == module_name:
            assert all(str(inspect.signature(method)) for method in list_methods(value))
