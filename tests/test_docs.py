"""The manual's examples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from helpers import run_python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES[1:]
        for number, code in enumerate(blocks(page, "python"), 1)
    ],
)
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_says(tmp_path):
    (code,) = blocks(PAGES[0], "python")
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    assert run_python(tmp_path / "example.py").strip() == code.rpartition("# ")[2].strip()


def test_the_testing_pages_test_passes(ranks):
    (code,) = blocks(ROOT / "docs/testing.md", "py")
    exec(code, names := {"__name__": "__main__"})
    names["test_accuracy"](ranks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), f"{file} is missing"
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading {anchor}"
