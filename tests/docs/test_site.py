"""The site has a page for each public name, links such names, and refuses those that do not exist."""

import importlib
import re
import runpy
import sys
from types import SimpleNamespace

import pytest

import instep.distributed
import instep.handlers
import instep.metrics
import instep.testing
from instep.metrics import Accuracy, Metric

from manual import ROOT


@pytest.fixture
def config(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return SimpleNamespace(**runpy.run_path(str(ROOT / "docs/conf.py")))


@pytest.fixture
def api_pages(config):
    return importlib.import_module("api_pages")


@pytest.fixture
def objects(api_pages, config):
    return api_pages.public_objects(config)


def test_every_public_name_is_found(objects):
    packages = [instep.metrics, instep.handlers, instep.distributed, instep.testing]
    for package in packages:
        for value in (getattr(package, name) for name in package.__all__):
            if isinstance(value, type(package)):
                packages.append(value)
            else:
                assert value in objects.values()


def test_a_short_name_means_one_thing(objects):
    names = [path.rpartition(".")[2] for path in objects]
    assert len(set(names)) == len(names)


def test_each_page_has_a_docstring_of_its_own(api_pages, objects):
    assert [path for path, value in objects.items() if api_pages.is_ours(value) and not value.__doc__] == []


def test_a_member_is_described_once_and_never_in_ignites_words(api_pages, objects):
    public = [value for value in objects.values() if api_pages.is_ours(value)]
    members = api_pages.documented_members(Metric, public)
    assert {"terms", "compute", "merge"} <= members.keys()
    assert all(getattr(Metric, name).__module__.startswith("instep.") for name in members)
    assert "merge" not in api_pages.documented_members(Accuracy, public)


def test_signatures_are_readable(api_pages, objects, config):
    app = SimpleNamespace(config=config)
    for path, value in objects.items():
        signature = api_pages.plain_signature(app, "class", path, value)
        assert signature is None or not re.search("[=( ]<", signature[0]), path
    signature, _ = api_pages.plain_signature(app, "class", "Accuracy", Accuracy)
    assert signature.startswith("(output_transform=identity, ")


@pytest.mark.slow
def test_names_become_links_and_wrong_ones_fail_the_build(config, tmp_path):
    source, site, log = tmp_path / "source", tmp_path / "site", tmp_path / "warnings"
    source.mkdir()
    (source / "index.md").write_text(
        "# Names\n\n"
        "`world()`, `Group.barrier` and `instep.distributed.launch` exist. `Engine` is not ours.\n\n"
        "`Group.nothing` and `instep.distributed.nothing` do not exist.\n",
        encoding="utf-8",
    )
    options = [
        "-q",
        "-W",
        "--keep-going",
        "-w",
        log,
        "-c",
        ROOT / "docs",
        "-D",
        "api_packages=instep.distributed",
    ]
    options += ["-D", "api_extras=instep.testing.check_metric", source, site]

    assert importlib.import_module("sphinx.cmd.build").build_main(list(map(str, options))) == 1
    refused = re.findall(r"index\.md.*`(.*)` is not a public name", log.read_text(encoding="utf-8"))
    assert refused == ["Group.nothing", "instep.distributed.nothing"]
    page = (site / "index.html").read_text(encoding="utf-8")
    assert re.findall(r'\.html#instep\.distributed\.([\w.]+)"', page) == ["world", "Group.barrier", "launch"]
