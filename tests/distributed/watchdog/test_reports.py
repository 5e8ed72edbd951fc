"""When ranks wait long in any collective, the job's own output says who holds them up, and where."""

import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.utils.data import DataLoader

from instep.distributed import DeadlineError, LateRankWarning, RankFailedError, RankLostError, world
from instep.distributed.discovery import channel_of
from instep.handlers import evaluate

from helpers import forked
from watching import LONG, backward, line_of, others_than, own_collective, squeeze, trainer_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ranks(min_size=2),
    pytest.mark.filterwarnings("ignore::instep.distributed.LateRankWarning"),
]


def rows_of(report):
    return [row.strip() for row in report.splitlines()[1:-1]]


def test_a_rank_stuck_in_its_step_is_named_once_and_the_job_goes_on(ranks, reports):
    def step(engine, loss):
        if (world().rank, engine.state.iteration) == (1, 3):
            reports.block()  # stuck in a step
        backward(engine, loss)

    assert ranks.run(lambda: trainer_of(step).run(range(5)).iteration) == [5] * ranks.size
    (report,) = reports.all
    assert re.match(r"ranks have been waiting for \d s\.\n", report)
    waiting, stuck = rows_of(report)
    place = line_of(backward, "backward")
    who = others_than(1, ranks.size)
    assert re.fullmatch(
        rf"{who} \| waits? in gradient averaging( for model \d+)?, iteration 3 \| {place}", waiting
    )
    assert stuck == f"rank 1 | is in no collective, iteration 3 | {line_of(step, 'stuck in a step')}"
    assert "The job is held up by rank 1. The wait goes on." in report


class Slow:
    def __init__(self, reports):
        self.reports = reports

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if (world().rank, index) == (0, 2):
            self.reports.block()  # stuck in a loader
        return index


def test_a_rank_stuck_in_its_loader(ranks, reports):
    ranks.run(lambda: trainer_of(backward, reproducible=True).run(DataLoader(Slow(reports))).iteration)
    stuck, waiting = rows_of(reports.all[0])
    assert (
        stuck
        == f"rank 0 | is in no collective, iteration 2 | {line_of(Slow.__getitem__, 'stuck in a loader')}"
    )
    assert waiting.startswith(f"{others_than(0, ranks.size)} | wait")
    assert " in gradient averaging" in waiting


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_a_rank_whose_loader_worker_is_stuck(ranks, reports):
    ranks.run(lambda: trainer_of(backward).run(DataLoader(Slow(reports), **forked(1))).iteration)
    assert "rank 0 | is in no collective (no batch from the loader's workers), iteration 2" in reports.all[0]


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod", "xla"])
def test_the_users_own_collective(ranks, reports):
    def job():
        own_collective()
        if world().rank == 1:
            reports.block()  # late for a collective
        return own_collective()

    assert ranks.run(job) == [ranks.size] * ranks.size
    waiting, late = rows_of(reports.all[0])
    name = {"horovod": "hvd.allreduce", "xla": "an XLA graph"}.get(ranks.backend, "(all_reduce|a collective)")
    assert re.fullmatch(rf"{others_than(1, ranks.size)} \| waits? in {name}.*in own_collective", waiting)
    assert late == f"rank 1 | is in no collective | {line_of(job, 'late for a collective')}"


def make_a_group():
    group = dist.new_group()
    # The other rank may still be connecting.
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.ranks(backends=["gloo"], max_size=2)
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(), "an asynchronous operation's wait()"),
        (lambda: dist.all_gather_object([None, None], 1), "all_gather_object"),
        (lambda: (dist.send if dist.get_rank() else dist.recv)(torch.ones(1), 1 - dist.get_rank()), "recv"),
        (make_a_group, "new_group"),
    ],
)
def test_other_ways_to_wait(ranks, reports, call, name):
    def job():
        if world().rank == 1:
            reports.block()
        call()

    ranks.run(job)
    assert f"rank 0 | waits in {name} | test_reports.py" in reports.all[0]
    assert "held up by rank 1." in reports.all[0]


@pytest.mark.ranks(backends=["gloo"], min_size=3)
def test_only_the_rank_that_a_subgroup_waits_for_is_blamed(ranks, reports):
    def job():
        pair = dist.new_group([0, 2])
        if world().rank:
            reports.block()
        if world().rank != 1:
            dist.barrier(pair)

    ranks.run(job)
    assert "The job is held up by rank 2. " in reports.all[0]


@pytest.mark.ranks(backends=["gloo"], min_size=3)
def test_a_rank_whose_count_is_ahead_by_its_messages_is_still_blamed(ranks, reports):
    def job():
        for other in (1, 2, 2):
            if world().rank in (0, other):
                dist.recv(torch.ones(1), 0) if world().rank else dist.send(torch.ones(1), other)
        if world().rank == 0:
            reports.block()
        dist.barrier()

    ranks.run(job)
    assert "The job is held up by rank 0. " in reports.all[0]
    # Later tests get ranks whose counts agree.
    with pytest.raises(RankFailedError):
        ranks.run(lambda: 1 / 0)


@pytest.mark.ranks(backends=["gloo"], max_size=2)
def test_neither_signals_nor_an_exchange_from_a_pool_hide_a_wait(ranks, reports):
    def step(engine, loss):
        if world().rank == 1:
            reports.block()  # stuck beside a pool
        backward(engine, loss)

    def job():
        trainer, earlier = trainer_of(step), signal.signal(signal.SIGALRM, lambda *_: None)
        with ThreadPoolExecutor() as pool:
            pool.submit(world().barrier).result()
            signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
            trainer.run([0])
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)

    ranks.run(job)
    assert "rank 0 | waits in gradient averaging" in reports.all[0]
    assert line_of(step, "stuck beside a pool") in reports.all[0]


@pytest.mark.ranks(backends=["gloo", "threads"], min_size=3)
def test_the_report_is_repeated_at_growing_intervals(ranks, reports):
    def job():
        if world().rank == 1:
            reports.block(3)
        world().barrier()

    ranks.run(job)
    first, second, third = (int(re.search(r"for (\d+) s", report)[1]) for report in reports.all)
    assert 1 <= first < second < third
    assert third >= 4


def test_the_late_rank_warning_says_where_it_is_and_names_the_operation(ranks, reports):
    def step(engine, batch):
        if world().rank == 1:
            reports.block(then=1)  # late in evaluate

    with pytest.warns(LateRankWarning):
        ranks.run(lambda: evaluate(Engine(step), [0]))
    (text,) = map(squeeze, ranks.warnings[0])
    assert f"for rank 1. Waiting:\n  {others_than(1, ranks.size)}: the end of evaluate\n" in text
    assert f"rank 1 | is in no collective, iteration 1 | {line_of(step, 'late in evaluate')}" in text


def test_the_deadline_error_says_where_the_late_rank_is(ranks, reports, monkeypatch):
    def job():
        if world().rank == 1:
            time.sleep(600)  # late for good
        world().barrier()

    monkeypatch.setenv("INSTEP_TIMEOUT", "2")
    with pytest.raises(DeadlineError, match=r"for rank 1\. Waiting:") as caught:
        ranks.run(job)
    assert f"rank 1 | is in no collective | {line_of(job, 'late for good')}" in squeeze(str(caught.value))


def test_launch_puts_the_report_in_its_error(ranks, reports):
    def step(engine, loss):
        if world().rank == 1:
            reports.block(3)  # stuck before it fails
            raise OSError("stale file handle")
        backward(engine, loss)

    with pytest.raises(RankFailedError, match="stale file handle") as caught:
        ranks.run(lambda: trainer_of(step).run(range(2)))
    assert f"iteration 1 | {line_of(step, 'stuck before it fails')}" in squeeze(str(caught.value))


@pytest.mark.ranks(backends=["gloo"], min_size=3)
def test_a_frozen_rank_is_not_answering(ranks, reports):
    def job():
        pids = world().all_gather(os.getpid())
        if world().rank == 1:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGSTOP)
        if world().rank == 2:
            reports.block()
            os.kill(pids[1], signal.SIGKILL)
        dist.barrier()

    with pytest.raises(RankLostError, match=r"(?s)Rank 1 was killed.*rank 1 +is not answering"):
        ranks.run(job)


@pytest.mark.ranks(backends=["gloo"], min_size=3)
def test_if_the_reader_is_gone_each_rank_prints_its_own_line(ranks, reports):
    def job():
        world().barrier()
        if world().rank == 0:
            # As a rank does that asks, and is then frozen.
            channel_of(None).start_watchdog().stop()
            time.sleep(0.6)
            channel_of(None).backend.board.put("watchdog", '["never concluded", null]')
        if world().rank != 2:
            reports.block(2)
        else:
            time.sleep(0.2)
        dist.barrier()

    ranks.run(job)
    own = sorted(report for report in reports.all if report.startswith("rank "))
    assert re.match(
        r"rank 1 has taken no step for \d+ s.\n  rank 1 \| is in no collective \| test_rep", own[0]
    )
    assert re.match(r"rank 2 has been waiting for \d+ s.\n  rank 2 \| waits in barrier \| test_rep", own[1])


def test_the_job_can_be_ended_at_the_deadline(ranks, reports, monkeypatch):
    def step(engine, loss):
        if world().rank == 1:
            time.sleep(600)  # stuck for good
        backward(engine, loss)

    def job():
        trainer = trainer_of(step)
        os.environ["INSTEP_TIMEOUT"] = "2"
        trainer.run(range(2))

    monkeypatch.setenv("INSTEP_WATCHDOG", "end")
    with pytest.raises(DeadlineError, match="INSTEP_WATCHDOG=end ends the job") as caught:
        ranks.run(job)
    assert f"iteration 1 | {line_of(step, 'stuck for good')}" in squeeze(str(caught.value))


@pytest.mark.ranks(max_size=2)
def test_it_can_be_turned_off(ranks, reports, monkeypatch):
    def job():
        time.sleep(LONG * world().rank)
        world().barrier()

    monkeypatch.setenv("INSTEP_WATCHDOG", "off")
    with pytest.warns(LateRankWarning, match=r"for rank 1\. Waiting:\n  rank 0: barrier\nThe wait goes on"):
        ranks.run(job)
    assert reports.all == []
