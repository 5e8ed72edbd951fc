"""Imports run one way, with no cycle, and only the backends touch the frameworks."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_USE = {
    "common": set(),
    "distributed": {"common"},
    "metrics": {"common", "distributed"},
    "handlers": {"common", "distributed"},
    "testing": {"common", "distributed", "metrics", "handlers"},
    "cli": {"common", "distributed", "metrics", "handlers"},
}
FRAMEWORKS = ("torch.distributed", "horovod.", "torch_xla")


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (f"{alias.name}." for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ("instep", *path.relative_to(ROOT).parts[: -node.level]) if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


@pytest.mark.parametrize("package", MAY_USE)
def test_imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for name in imports_of(path):
            if name.startswith("instep."):
                assert name.split(".")[1] in MAY_USE[package] | {package}, f"{path} imports {name}"
            assert "backends" in path.parts or not name.startswith(FRAMEWORKS), f"{path} imports {name}"


def file_of(name):
    """The file that ``instep.package.module.name`` is in."""
    parts = name.split(".")[1:]
    while parts:
        for path in (ROOT.joinpath(*parts).with_suffix(".py"), ROOT.joinpath(*parts, "__init__.py")):
            # Some file systems ignore case, and would take a class for its module.
            if path.is_file() and path.name in {each.name for each in path.parent.iterdir()}:
                return path.relative_to(ROOT)
        parts.pop()
    raise AssertionError(f"{name} is in no file")


def imports_between_files():
    """Those inside functions, and for type checkers, count too."""
    return {
        (path.relative_to(ROOT), file_of(name))
        for package in MAY_USE
        for path in (ROOT / package).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("instep.")
    }


def assert_no_cycle(edges):
    graph = {}
    for user, used in edges:
        graph.setdefault(user, set()).update({used} - {user})
    assert len(graph) > 1
    TopologicalSorter(graph).prepare()


def test_no_files_import_each_other():
    assert_no_cycle(imports_between_files())


def test_no_entries_of_a_package_import_each_other():
    """So each folder in it can be understood from those below it."""
    assert_no_cycle((user.parts[:2], used.parts[:2]) for user, used in imports_between_files())
