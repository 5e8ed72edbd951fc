"""The manual's examples run, its links lead somewhere, and its guides stay short."""

import re
import runpy
from pathlib import Path

import pytest

from helpers import run_python
from manual import ROOT, blocks, script_of

PAGES = sorted(path.relative_to(ROOT) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = [page for page in PAGES if "reference" not in page.parts and page.stem != "CHANGELOG"]
RECIPES = [page for page in PAGES if "recipes" in page.parts]
WITH_THEIR_OWN_TESTS = [Path("README.md"), Path("docs/tutorial.md"), *RECIPES]


def name_of(page):
    return "-".join(page.with_suffix("").parts).removeprefix("docs-")


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{name_of(page)}-{number}")
        for page in PAGES
        if page not in WITH_THEIR_OWN_TESTS
        for number, code in enumerate(blocks(page), 1)
    ],
)
def test_example_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")


@pytest.mark.slow
def test_the_readmes_example_prints_what_it_says(tmp_path):
    (code,) = blocks("README.md")
    assert (
        run_python(script_of("README.md", tmp_path / "example.py")).strip()
        == code.rpartition("# ")[2].strip()
    )


@pytest.mark.parametrize("page", RECIPES, ids=name_of)
def test_each_recipe_has_a_test(page):
    test = Path(__file__).with_name("recipes") / f"test_{page.stem.replace('-', '_')}.py"
    assert page.as_posix() in test.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    path = ROOT / page
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text(encoding="utf-8")):
        target = path.parent / file if file else path
        assert target.exists(), f"{file} is missing"
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading {anchor}"


def test_the_guides_stay_short():
    """Details belong in docstrings and in the reference."""
    assert sum(len((ROOT / page).read_text(encoding="utf-8").split()) for page in GUIDES) <= 14_000
