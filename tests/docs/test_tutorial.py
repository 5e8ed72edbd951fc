"""A reader who copies docs/tutorial.md gets the output that it shows.

Run as a script, this file follows the page in a folder, and prints each command's output as JSON.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from sklearn.metrics import accuracy_score, recall_score

from forking import SLOW_IMPORTS, run_with_forks
from helpers import run_python
from manual import ROOT, blocks

pytestmark = pytest.mark.slow

PAGE = "docs/tutorial.md"
# What the page asks the reader to do with a block of Python stands in the paragraph before it.
STEP = re.compile(r"([^\n]*)\n\n```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
TIME = re.compile(r"[\d.]+ (?:ms|s)\b(?: \([\d.,]+/s\))?")
DECIMAL = re.compile(r"\d+\.\d+")


def shell(commands, folder):
    """Returns standard output and standard error together, as a terminal shows them."""
    environ = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    with subprocess.Popen(["bash", "-c", commands], cwd=folder, env=environ, **options) as process:
        try:
            output = process.communicate(timeout=240)[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output


def in_a_fork(command, folder):
    """The same for one plain command, whose processes are forks: new ones spend most time on imports."""

    def run(program, *arguments):
        os.chdir(folder)
        for descriptor in 1, 2:
            os.dup2(file.fileno(), descriptor)
        run_with_forks(*(arguments if program == "python" else (program, *arguments)))

    with tempfile.TemporaryFile("a+") as file:
        process = multiprocessing.get_context("fork").Process(target=run, args=shlex.split(command))
        process.start()
        process.join()
        file.seek(0)
        output = file.read()
    assert process.exitcode == 0, output
    return output


def follow_the_page(folder):
    """Saves and edits files as the page says, and yields the output of each of its commands."""
    for words, language, code in STEP.findall((ROOT / PAGE).read_text(encoding="utf-8")):
        if language == "sh":
            yield (shell if code.count("\n") > 1 else in_a_fork)(code, folder)
            continue
        (name,) = re.findall(r"`(\w+\.py)`", words)
        if place := re.search(r"above the line with `(.+?)`", words):
            before, after = (folder / name).read_text(encoding="utf-8").split(f"\n{place[1]}")
            code = f"{before}\n{code}\n{place[1]}{after}"
        (folder / name).write_text(code, encoding="utf-8")


def by_step(outputs):
    steps = "plain", "two_ranks", "stopped", "resumed", "report"
    return SimpleNamespace(**dict(zip(steps, outputs, strict=True)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tutorial")


@pytest.fixture(scope="module")
def printed(folder):
    # Without a buffer a line and its end are two writes, and two ranks' lines could run together.
    path = f"{ROOT / 'tests/support'}{os.pathsep}{os.environ['PYTHONPATH']}"
    environ = {"PYTHONUNBUFFERED": "", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return by_step(json.loads(run_python(__file__, folder, env=environ)))


@pytest.fixture(scope="module")
def shown():
    return by_step(blocks(PAGE, "text"))


def lines(output, *starts):
    return [line for line in TIME.sub("TIME", output).splitlines() if line.startswith(starts or "")]


def assert_alike(printed, shown):
    """Training rounds by the processor, which may move a value by an image or so in a slice of 45."""
    printed, shown = ("\n".join(text) for text in (printed, shown))
    assert DECIMAL.sub("#", printed) == DECIMAL.sub("#", shown)
    numbers = [list(map(float, DECIMAL.findall(text))) for text in (printed, shown)]
    assert numbers[0] == pytest.approx(numbers[1], abs=0.05)


@pytest.mark.parametrize("step", ["plain", "two_ranks", "report"])
def test_a_step_prints_what_the_page_shows(step, printed, shown):
    assert_alike(lines(getattr(printed, step)), lines(getattr(shown, step)))


def test_the_preempted_job_prints_what_the_page_shows_wherever_it_stops(printed, shown):
    def kinds_of_line(output):
        return {re.sub(r"(?<=^Epoch) .*|ranks? [-\d, ]+|\d[\d.]*", "", line) for line in lines(output)}

    assert kinds_of_line(printed.stopped) == kinds_of_line(shown.stopped)
    assert kinds_of_line(printed.resumed) == kinds_of_line(shown.resumed)


def test_the_preempted_job_ends_with_the_bits_of_the_undisturbed_one(printed, shown):
    for job in printed, shown:
        (step,) = re.findall(r"Stopped by Preemption at epoch \d, iteration (\d+)", job.stopped)
        assert 28 <= int(step) < 84
        assert job.stopped.endswith("Exit status 75\n")
        assert re.match(rf"Resumed at epoch \d, iteration {step}, from \S+_{step}.pt", job.resumed)

        results = "Validation", "This rank's result"
        assert lines(job.stopped + job.resumed, *results) == lines(job.two_ranks, *results)
        first, second = lines(job.resumed, "This rank's result")
        assert first == second


def test_the_report_is_right_on_any_number_of_ranks(printed, shown, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    runpy.run_path("report.py")
    task = sys.modules.pop("task")
    assert capsys.readouterr().out == printed.report
    for job in printed, shown:
        (overall,) = re.findall(r"accuracy +(\d\.\d+)", job.report)
        assert f"accuracy {overall}," in lines(job.two_ranks, "Validation")[-1]

    images, labels = task.validation.tensors
    guesses = task.model.eval()(images).argmax(1)
    assert f"accuracy {accuracy_score(labels, guesses):.4f} [" in " ".join(printed.report.split())
    right = zip(labels.bincount().tolist(), recall_score(labels, guesses, average=None), strict=True)
    rows = re.findall(r"(?m)^ +(\d) +(\d+) +(\d\.\d+) ", printed.report)
    assert [(int(digit), int(size), float(value)) for digit, size, value in rows] == [
        (digit, size, round(recall, 4)) for digit, (size, recall) in enumerate(right)
    ]


if __name__ == "__main__":
    for module in "sklearn.datasets", *SLOW_IMPORTS:
        importlib.import_module(module)
    print(json.dumps(list(follow_the_page(Path(sys.argv[1])))))
