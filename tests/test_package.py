"""Installed outside the checkout, from a wheel or from a git URL, the package is whole and works."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.package]

ROOT = Path(__file__).parents[1]
PACKAGES = ["cli", "common", "distributed", "handlers", "metrics", "testing"]
PIP_OPTIONS = ["--quiet", "--no-deps", "--no-build-isolation"]


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *PIP_OPTIONS, repository, cwd=folder)
    return next(folder.glob("instep-*.whl"))


def test_the_wheel_holds_every_module(wheel):
    sources = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    expected = {f"instep/{path.relative_to(ROOT).as_posix()}" for path in sources}
    expected |= {f"instep/{package}/py.typed" for package in PACKAGES}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("instep/")} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_example(source, wheel, repository, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    # The dependencies are borrowed. A folder named in a .pth file does not have its own .pth files
    # read, so the editable install in it stays out of reach.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(
        "\n".join(site.getsitepackages())
    )
    target = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    run(python, "-m", "pip", "install", *PIP_OPTIONS, "--ignore-installed", target, cwd=tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")

    where = "import importlib.util; print(importlib.util.find_spec('instep.metrics').origin)"
    assert run(python, "-c", where, cwd=tmp_path).startswith(str(tmp_path))
    run(python.with_name("instep"), "run", "-n", "2", "examples/train.py", "digits", "out", "2", cwd=tmp_path)
    assert list((tmp_path / "out").glob("best_model_*.pt"))
