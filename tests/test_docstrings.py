"""`help()` explains each public name, and the examples in it run."""

import doctest
import inspect
from importlib import import_module

import pytest

from tests.pages import ROOT

PACKAGES = ["", ".graph", ".nodes", ".reducers", ".runtime", ".spec", ".state", ".testing"]
MODULES = [import_module(f"handrail{package}") for package in PACKAGES]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if name != "Reducer"  # an alias of a type cannot have a docstring
}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("handrail/**/*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example(name):
    value = PUBLIC[name]
    assert "Example:" in value.__doc__
    if inspect.isfunction(value) and not name.startswith("handrail.reducers"):
        for argument in inspect.signature(value).parameters:
            assert f"{argument}:" in value.__doc__


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert (failed, attempted > 0) == (0, True)
