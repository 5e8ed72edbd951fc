"""Ranks that fall out of step get an error that says who was doing what."""

import os
import signal
import time

import pytest
import torch

from instep.distributed import (
    DeadlineError,
    LateRankWarning,
    MismatchError,
    RankFailedError,
    RankLostError,
    local,
    world,
)
from instep.distributed.discovery import channel_of
from instep.distributed.errors import name_ranks
from instep.metrics import Accuracy

from helpers import error_of, wait_for

pytestmark = pytest.mark.ranks(min_size=2)
PROCESSES = ["gloo", "nccl", "horovod"]


def accuracy_of_rank_0(group=None):
    metric = Accuracy(group=group)
    metric.update(([1, 0, 1, 1], [1, 1, 1, 1]))
    return metric.compute()


def test_different_operations_are_an_error_at_once_and_the_group_goes_on(ranks):
    def job():
        error = error_of(world().barrier if world().rank == 1 else lambda: world().all_gather("x" * 9000))
        return error, world().all_reduce(1)

    for error, afterwards in ranks.run(job):
        assert error.startswith("MismatchError")
        assert "rank 1: barrier" in error
        assert ": all_gather" in error
        assert afterwards == ranks.size


def test_one_rank_computes_alone_on_the_local_group(ranks):
    assert ranks.run(lambda: accuracy_of_rank_0(local()) if world().rank == 0 else None)[0] == 3 / 4


def test_one_rank_computing_alone_on_the_world_is_an_error(ranks):
    with pytest.raises(
        MismatchError, match=r"rank 0: compute of Accuracy.*\n  ranks? 1.*: the end of the launched"
    ) as caught:
        ranks.run(lambda: accuracy_of_rank_0() if world().rank == 0 else None)
    assert "Compute the metric on every rank" in str(caught.value)


def test_the_advice_depends_on_whether_all_ranks_are_computing(ranks):
    def job():
        metric = Accuracy().named(str(world().rank))
        return error_of(world().barrier if world().rank else metric.compute), error_of(metric.compute)

    alone, unlike = ranks.run(job)[0]
    assert "on every rank" in alone and "group=local()" in alone and ".named" not in alone
    assert ".named" in unlike and "group=local()" not in unlike


def test_launch_prints_the_table_once_and_keeps_the_users_line(ranks):
    def job():
        return world().barrier() if world().rank else world().all_gather(1)

    with pytest.raises(MismatchError) as caught:
        ranks.run(job)
    assert isinstance(caught.value.__cause__, MismatchError)
    printed = str(caught.value)
    assert printed.count("rank 0: all_gather") == 1
    assert "in job\n    return world().barrier() if" in printed


def test_compute_never_pairs_with_an_all_reduce(ranks):
    def job():
        return error_of(accuracy_of_rank_0 if world().rank == 0 else lambda: world().all_reduce(100))

    assert all(error.startswith("MismatchError") for error in ranks.run(job))


@pytest.mark.slow
@pytest.mark.ranks(backends=PROCESSES, max_size=2)
def test_compute_never_pairs_with_the_users_own_collective(ranks, monkeypatch):
    def job():
        if world().rank == 0:
            return accuracy_of_rank_0()
        for _ in range(2):
            number = torch.tensor(100.0, device=world().device)
            if world().backend == "horovod":
                import horovod.torch as hvd

                hvd.allreduce(number)
            else:
                torch.distributed.all_reduce(number)
        return None

    ranks.run(lambda: None)
    monkeypatch.setenv("INSTEP_TIMEOUT", "1")
    with pytest.raises(DeadlineError, match=r"for rank 1. Waiting:\n  rank 0: compute of Accuracy"):
        ranks.run(job)


def test_an_exception_comes_back_with_its_rank_and_traceback(ranks):
    def job():
        if world().rank == 1:
            raise KeyError("no such layer")
        world().barrier()

    with pytest.raises(
        RankFailedError, match=r"(?s)Rank 1 failed: KeyError: 'no such layer'.*in job"
    ) as caught:
        ranks.run(job)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.slow
@pytest.mark.ranks(min_size=3)
def test_a_failure_is_heard_while_a_third_rank_is_busy(ranks, tmp_path):
    def fail():
        with channel_of(None).guard("the test"):
            raise ValueError("bad batch")

    def job():
        if world().rank == 2:
            wait_for(tmp_path / "0")
            wait_for(tmp_path / "1")
        error = error_of(fail if world().rank == 1 else world().barrier)
        (tmp_path / str(world().rank)).touch()
        return error, world().all_gather(world().rank)

    for error, afterwards in ranks.run(job):
        assert "ValueError: bad batch" in error
        assert afterwards == list(range(ranks.size))


@pytest.mark.slow
@pytest.mark.ranks(backends=PROCESSES)
def test_a_killed_rank_is_named_by_the_launcher_and_by_the_others(ranks, tmp_path):
    def job():
        world().barrier()
        if world().rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / str(world().rank)).write_text(error_of(accuracy_of_rank_0))

    with pytest.raises(RankLostError, match="Rank 1 was killed by SIGKILL"):
        ranks.run(job)
    seen = (tmp_path / "0").read_text()
    assert seen.startswith("RankLostError: Lost contact with rank 1 ")
    assert "compute of Accuracy" in seen


@pytest.mark.slow
def test_a_late_rank_is_named_in_a_warning_and_then_waited_for(ranks, monkeypatch):
    def job():
        world().barrier()
        time.sleep(3.7 if world().rank == 0 else 0)
        return accuracy_of_rank_0()

    ranks.run(lambda: None)
    monkeypatch.setenv("INSTEP_TIMEOUT", "5.5")
    with pytest.warns(LateRankWarning, match=r"for rank 0. Waiting:\n  ranks? 1.*: compute of Accuracy"):
        assert ranks.run(job) == [3 / 4] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [0] + [1] * (ranks.size - 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::instep.distributed.LateRankWarning")
def test_at_the_deadline_the_wait_ends_and_the_group_refuses_more(ranks, monkeypatch, tmp_path):
    def job():
        errors = None
        if world().rank:
            # The others have given up by the time of its deadline.
            time.sleep(0.9 * (world().rank == 1))
            errors = error_of(world().broadcast), error_of(world().barrier)
            (tmp_path / str(world().rank)).touch()
        # A rank that had ended would be named too.
        for rank in range(1, world().size):
            wait_for(tmp_path / str(rank))
        return errors or error_of(world().broadcast, "x" * 9000)

    ranks.run(lambda: None)
    monkeypatch.setenv("INSTEP_TIMEOUT", "1.5")
    too_late, *others = ranks.run(job)
    assert too_late.startswith("DeadlineError")
    for first, second in others:
        assert first.startswith("DeadlineError")
        assert "for rank 0." in first
        assert "fell out of step before" in second


def test_a_bad_timeout_is_named(monkeypatch):
    from instep.distributed.settings import deadline_seconds

    monkeypatch.setenv("INSTEP_TIMEOUT", "soon")
    with pytest.raises(ValueError, match="INSTEP_TIMEOUT must be a positive number of seconds, got 'soon'"):
        deadline_seconds()


def test_many_ranks_are_named_in_ranges():
    assert name_ranks([7, 0, 1, 3, 4, 5, 6, 9]) == "ranks 0, 1, 3-7, 9"
