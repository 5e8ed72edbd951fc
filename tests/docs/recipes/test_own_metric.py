"""The tests in the recipe for a metric of one's own pass, in a project that has only installed instep."""

import re

import pytest

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/own-metric.md"


@pytest.mark.slow
def test_the_pages_tests_pass_on_the_matrix(tmp_path):
    (command,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    script_of(PAGE, tmp_path / "test_within.py")
    printed = run_python("-m", *command.split(), cwd=tmp_path, env={"PYTEST_ADDOPTS": ""})
    assert re.findall(r"^test_within\.py::\S+ \w+", printed, re.MULTILINE) == shown.splitlines()
    assert re.search(r"= 4 passed\b", printed), printed
