"""The layers of docs/development.md: imports run from the top down, and the plan only plans."""

import ast
import graphlib
import re

import pytest
from conftest import ROOT

TABLE = (ROOT / "docs/development.md").read_text().partition("## Architecture")[2].split("\n\n")[2]
LAYERS = [re.findall(r"`(\w+)(?:\.py|/)`", row.split("|")[1]) for row in TABLE.splitlines()[2:]]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "qtool").rglob("*.py")
}


def imports(module):
    """The modules that it imports: as it loads, in a function, or for the type checker."""
    tree = ast.parse(MODULES[module].read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield whole if whole in MODULES else node.module


def layer(module):
    return module.split(".")[1]


@pytest.mark.parametrize("name", sorted({layer(m) for m in MODULES if m != "qtool"}))
def test_imports_run_down(name):
    upward = {
        (module, used)
        for module in MODULES
        if module != "qtool" and layer(module) == name
        for used in imports(module)
        if used.startswith("qtool.") and DEPTH[layer(used)] < DEPTH[name]
    }
    if name == "run":  # run/files.py opens vendors' checkpoints
        upward = {(module, used) for module, used in upward if layer(used) != "models"}
    assert name in DEPTH and not upward


def test_there_is_no_cycle():
    graph = {module: set(imports(module)) for module in MODULES}
    assert set(MODULES) <= set(graphlib.TopologicalSorter(graph).static_order())


@pytest.mark.parametrize(
    "libraries, allowed",
    [
        ({"torch", "transformers"}, lambda module: module.startswith("qtool.models.frameworks")),
        ({"threading", "concurrent"}, lambda module: layer(module) not in ("plan", "ops", "types")),
    ],
)
def test_frameworks_and_threads_stay_in_their_layers(libraries, allowed):
    users = {m for m in MODULES if libraries & {used.split(".")[0] for used in imports(m)}}
    assert [module for module in users if not allowed(module)] == []
