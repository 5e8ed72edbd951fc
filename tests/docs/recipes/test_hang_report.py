"""The recipe's script hangs with the report on the page, and its cure works."""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from helpers import run_python
from manual import ROOT, blocks

PAGE = "docs/recipes/hang-report.md"
(SCRIPT,) = blocks(PAGE)
# The ranks import the whole script, so they get this too, and its lines keep their numbers.
REPORT_SOONER = "import instep.distributed.settings\ninstep.distributed.settings._WARNING_SECONDS = 2.0\n"

pytestmark = pytest.mark.slow


def as_on_the_page(text):
    """The page breaks long lines, and waits longer."""
    return " ".join(re.sub(r"for \d+ s\.", "for 30 s.", text).split())


def test_the_script_hangs_with_that_report(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + REPORT_SOONER)
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=environ, capture_output=True, text=True, timeout=300
    )
    (shown,) = blocks(PAGE, "text")
    assert (done.returncode, done.stdout) == (1, "")
    assert as_on_the_page(shown) in as_on_the_page(done.stderr)
    assert "\ninstep.distributed.errors.DeadlineError: " in done.stderr

    in_log, in_step = map(int, re.findall(r"train\.py:(\d+)", shown))
    assert "all_reduce" in SCRIPT.splitlines()[in_log - 1]
    assert "backward" in SCRIPT.splitlines()[in_step - 1]
    assert f"on line {in_log}," in (ROOT / PAGE).read_text(encoding="utf-8")


def test_the_cure_lets_it_finish(tmp_path):
    (cure,) = blocks(PAGE, "py")
    cured, count = re.subn(r"(?<=def log\(\):\n)(.+\n)+", textwrap.indent(cure, " " * 8), SCRIPT)
    assert count == 1
    (tmp_path / "train.py").write_text(cured)
    first, second = map(float, re.findall(r"^loss (.*)$", run_python(tmp_path / "train.py"), re.MULTILINE))
    # Each of an epoch's 10 steps takes 40% off the model's output, whose square is the loss.
    assert second == pytest.approx(first * 0.6**20, rel=0.05, abs=1e-10)
