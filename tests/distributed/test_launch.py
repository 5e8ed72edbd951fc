import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from instep.distributed import RankFailedError, RankLostError, launch, world
from instep.metrics import Accuracy

from helpers import run_python, wait_for


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_end(pids):
    end = time.monotonic() + 10
    while not all(map(is_gone, pids)) and time.monotonic() < end:
        time.sleep(0.05)
    return all(map(is_gone, pids))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs real-time signals")
def test_a_death_by_a_signal_without_a_name():
    number = signal.SIGRTMIN + 1
    with pytest.raises(RankLostError, match=f"Rank 0 was killed by signal {number}$"):
        launch(signal.raise_signal, number, backend="gloo", nprocs=1)


def test_threads_get_arguments_of_their_own():
    def job(seen):
        seen.append(world().rank)
        return seen

    assert launch(job, [], backend="threads", nprocs=3) == [[0], [1], [2]]


def test_a_large_world_of_threads():
    assert launch(lambda: world().all_reduce(world().rank), backend="threads", nprocs=64) == [2016] * 64


def test_inside_a_job_it_joins_that_job(ranks):
    backend = None if ranks.backend == "threads" else ranks.backend
    results = ranks.run(lambda: launch(lambda: world().rank, backend=backend, nprocs=world().size))
    assert results == [list(range(ranks.size))] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


def test_inside_a_job_it_says_what_it_cannot_honour(ranks):
    other = "nccl" if ranks.backend == "gloo" else "gloo"
    with pytest.warns(UserWarning, match="This job is already running"):
        results = ranks.run(lambda: launch(lambda: world().rank, backend=other, nprocs=99))
    assert results == [list(range(ranks.size))] * ranks.size
    assert ranks.warnings[-1] == [
        f"This job is already running, so it runs on {ranks.backend} and not on {other}",
        f"This job is already running, so its size is {ranks.size} and nprocs=99 has no effect",
    ]


@pytest.mark.ranks(min_size=2, max_size=2)
def test_a_joined_job_keeps_a_result_that_cannot_be_sent(ranks):
    with pytest.warns(UserWarning, match="A set cannot be sent"):
        assert ranks.run(lambda: launch(lambda: {world().rank})) == [[{0}, None], [None, {1}]]


@pytest.mark.slow
def test_a_failure_leaves_no_process_behind(tmp_path):
    def job():
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (tmp_path / str(world().rank)).write_text(f"{os.getpid()} {child.pid}")
        world().barrier()
        if world().rank == 0:
            time.sleep(600)
        raise ValueError("bad batch")

    with pytest.raises(RankFailedError, match="Rank 1 failed: ValueError: bad batch"):
        launch(job, backend="gloo", nprocs=2)
    pids = [int(pid) for file in tmp_path.iterdir() for pid in file.read_text().split()]
    assert len(pids) == 4
    assert all_end(pids)


@pytest.mark.slow
def test_ranks_end_when_their_parent_is_killed(tmp_path):
    code = (
        "import os, pathlib, time; from instep.distributed import launch\n"
        "def job(): os.symlink(str(os.getpid()), 'pid'); pathlib.Path('ready').touch(); time.sleep(600)\n"
        "launch(job, backend='gloo')"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as parent:
        try:
            wait_for(tmp_path / "ready", 120)
        finally:
            parent.send_signal(signal.SIGKILL)
    assert all_end([int(os.readlink(tmp_path / "pid"))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "mpi"}, r"backend must be one of 'gloo'.*got 'mpi'"),
        ({"nprocs": 0}, "nprocs must be at least 1, got 0"),
        ({"backend": "nccl", "nprocs": 999}, "Cannot launch on nccl"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        launch(print, **options)


def test_a_metric_may_be_an_argument():
    def job(metric):
        metric.update(([1], [world().rank]))
        return metric.compute()

    assert launch(job, Accuracy(), backend="threads", nprocs=2) == [0.5, 0.5]


@pytest.mark.slow
def test_the_scripts_own_classes_pickle_in_the_ranks(tmp_path):
    (tmp_path / "job.py").write_text("""
import pickle
from instep.distributed import launch

class Settings:
    pass

def job():
    return pickle.loads(pickle.dumps(Settings())), rate

if __name__ == "__main__":
    rate = 0.5
    ((settings, seen),) = launch(job, backend="gloo")
    print(type(settings) is Settings, seen)
""")
    assert run_python(tmp_path / "job.py") == "True 0.5\n"


@pytest.mark.slow
def test_a_rank_that_dies_before_it_reads_large_arguments_is_reported(tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, os
if multiprocessing.current_process().name.endswith("-2"):
    os._exit(3)
from instep.distributed import RankLostError, launch

if __name__ == "__main__":
    try:
        launch(len, bytes(5_000_000), backend="gloo", nprocs=2)
    except RankLostError as error:
        print(error)
""")
    assert run_python(tmp_path / "job.py") == "Rank 1 exited with status 3\n"
