"""Imports point one way, and no object's private members are used from outside it."""

import ast

import pytest
from helpers import ROOT

PACKAGE = ROOT / "numba_optim"
# A module may import from its own folder, and from the lines above its own.
LAYERS = [
    {"_errors", "_gradients", "_guards", "_result"},
    {"_kernels"},
    {"_native"},
    {"_base"},
    {"_model", "_plan"},
    {"_targets"},
    {"_engine"},
    {"_io", "_mpi", "_members", "functional", "schedules"},
    {"_saving"},
    {"_optimizer", "_loss_scaler"},
    {"_algorithms", "mpi"},
    {"_tools", "torch"},
    {"_minimize"},
    {"__init__", "__main__"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}
NAMED_TUPLE_METHODS = {"_fields", "_fields_", "_replace", "_asdict"}


def nodes(name):
    return ast.walk(ast.parse(SOURCES[name].read_bytes()))


def imported_parts(name):
    """The files and folders at the top of the package that a file imports from."""
    folders = name.split("/")[:-1]
    for node in nodes(name):
        if isinstance(node, ast.ImportFrom) and node.level:
            path = folders[: len(folders) + 1 - node.level] + (node.module or "").split(".")
            tops = path[:1] if path[0] else [alias.name for alias in node.names]
            yield from (top for top in tops if top != "__version__")


@pytest.mark.parametrize("name", SOURCES)
def test_imports_point_down(name):
    own = name.split("/")[0].removesuffix(".py")
    assert [top for top in imported_parts(name) if top != own and HEIGHT[top] >= HEIGHT[own]] == []


def test_private_members_stay_private():
    found = [
        f"{name}: {ast.unparse(node)}"
        for name in SOURCES
        for node in nodes(name)
        if isinstance(node, ast.Attribute)
        and not name.startswith("_native/")
        and node.attr.startswith("_")
        and not node.attr.endswith("__")
        and node.attr not in NAMED_TUPLE_METHODS
        and ast.unparse(node.value) not in ("self", "cls", "super()")
    ]
    assert found == []
