"""Imports run one way, and only the backends touch the frameworks."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_USE = {
    "distributed": set(),
    "metrics": {"distributed"},
    "handlers": {"distributed"},
    "testing": {"distributed", "metrics", "handlers"},
    "cli": {"distributed", "metrics", "handlers"},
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
                assert name.split(".")[1] in MAY_USE[package] | {package, "common"}, f"{path} imports {name}"
            assert "backends" in path.parts or not name.startswith(FRAMEWORKS), f"{path} imports {name}"
