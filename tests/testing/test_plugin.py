import os
import subprocess
import sys

import pytest

from instep.distributed import RankFailedError

ANOTHER_PROJECT = """
import time
from instep.distributed import world
from instep.metrics import Accuracy
from instep.testing import check_metric

def stuck_on_rank_1():
    while world().rank == 1:
        time.sleep(0.1)

def test_check(ranks):
    check_metric(Accuracy, ([1, 0, 1, 1], [1, 1, 1, 1]), expected=0.75, ranks=ranks)

def test_stuck(ranks):
    ranks._timeout = 2
    ranks.run(stuck_on_rank_1)

def test_after_the_fault(ranks):
    assert ranks.run(lambda: world().all_reduce(1)) == [2, 2]
"""


def pytest_in(folder, source, *options):
    (folder / "test_theirs.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300).stdout


def test_workers_are_kept_and_replaced_after_a_fault(ranks):
    pids = ranks.run(os.getpid)
    assert ranks.run(os.getpid) == pids
    with pytest.raises(RankFailedError, match="ZeroDivisionError"):
        ranks.run(lambda: 1 / 0)
    assert set(ranks.run(os.getpid)).isdisjoint(pids)


def test_ranks_see_the_tests_environment_and_folder(ranks, monkeypatch, tmp_path):
    def job():
        return os.environ.get("COLOUR"), os.getcwd()

    with monkeypatch.context() as patch:
        patch.setenv("COLOUR", "red")
        patch.chdir(tmp_path)
        assert ranks.run(job) == [("red", os.getcwd())] * ranks.size
    assert ranks.run(job) == [(None, os.getcwd())] * ranks.size


@pytest.mark.slow
def test_another_project_gets_the_matrix_and_each_stack_of_a_stuck_test(tmp_path):
    output = pytest_in(tmp_path, ANOTHER_PROJECT, "--backend=gloo", "--world-size=2")
    assert "1 failed, 2 passed" in output
    assert "Rank 0:\n  finished" in output
    assert "in stuck_on_rank_1" in output.partition("Rank 1:\n")[2]


@pytest.mark.slow
def test_a_missing_backend_skips_unless_it_was_asked_for(tmp_path):
    source = "def test_nothing(ranks):\n    assert ranks.size == 999"
    skipped = pytest_in(tmp_path, source, "--world-size=999", "-m", "gpu")
    failed = pytest_in(tmp_path, source, "--world-size=999", "--backend=nccl")
    assert "1 skipped" in skipped
    assert "1 error" in failed
    assert all("Cannot run on nccl" in output for output in (skipped, failed))


@pytest.mark.slow
def test_a_project_keeps_its_own_option_and_parameter_of_the_same_names(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--backend')")
    source = """
import pytest

@pytest.mark.parametrize("ranks", [7])
def test_own(ranks, request):
    assert (ranks, request.config.getoption("--backend")) == (7, "sqlite")
"""
    assert "1 passed" in pytest_in(tmp_path, source, "--backend=sqlite", "--instep-backend=gloo")
