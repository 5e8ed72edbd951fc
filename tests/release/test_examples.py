"""The examples in each release's README and manual still run, as that release had them."""

import runpy
import shutil
from pathlib import Path

import pytest

from helpers import run_python


def examples(pattern, but=()):
    paths = sorted(Path(__file__).parent.glob(f"*/examples/{pattern}.txt"))
    paths = [path for path in paths if not path.name.startswith(but)]
    return pytest.mark.parametrize("path", paths, ids=lambda path: f"{path.parents[1].name}-{path.stem}")


@examples("*", but=("README", "test_"))
def test_example_runs(path, tmp_path, monkeypatch):
    """The examples hold their own assertions."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(shutil.copy(path, "example.py"), run_name="__main__")


@pytest.mark.slow
@examples("README-*")
def test_the_readmes_example_prints_what_it_says(path, tmp_path):
    printed = run_python(shutil.copy(path, tmp_path / "example.py"), cwd=tmp_path)
    assert printed.strip() == path.read_text(encoding="utf-8").rpartition("# ")[2].strip()


@examples("test_*")
def test_the_testing_pages_test_passes(path, ranks):
    exec(path.read_text(encoding="utf-8"), names := {"__name__": "__main__"})
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    test(ranks)
