"""The watchdog neither ends nor alarms a job that is sound."""

import gc
import io
import os
import threading
import time
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from torch.utils.data import DataLoader

from instep.distributed import LateRankWarning, world
from instep.distributed.discovery import resolve
from instep.handlers import Checkpoint

from helpers import forked, wait_for
from watching import LONG, backward, own_collective, trainer_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.ranks(min_size=2),
    pytest.mark.filterwarnings("error::UserWarning"),
]
on_two_gloo_ranks = pytest.mark.ranks(backends=["gloo"], max_size=2)
on_three_gloo_ranks = pytest.mark.ranks(backends=["gloo"], min_size=3)


def test_all_ranks_are_slow(ranks, reports):
    def step(engine, loss):
        time.sleep(LONG if engine.state.iteration == 2 else 0)
        backward(engine, loss)

    ranks.run(lambda: trainer_of(step).run(range(3)).iteration)
    assert reports.all == []


@pytest.mark.ranks(backends=["gloo", "xla"], max_size=2)
def test_all_ranks_compute_for_long_inside_torch(ranks, reports):
    def job():
        weight = torch.eye(700, device=world().device, requires_grad=True)
        loss, start = weight, time.monotonic()
        (weight.cpu() @ weight.cpu()).sum().backward()
        for _ in range(min(int(LONG / (time.monotonic() - start)) + 1, 150)):
            loss = loss @ weight
        world().barrier()
        loss.sum().backward()
        weight.grad.cpu()
        # The ranks share cores, and must not wait for each other in the last exchange.
        (reports.folder / str(world().rank)).touch()
        wait_for(reports.folder / str(1 - world().rank))

    ranks.run(job)
    assert reports.all == []


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod"], max_size=2)
def test_many_short_waits_are_not_one_long_one(ranks, reports):
    def job():
        for _ in range(25):
            time.sleep(world().rank * LONG / 25)
            own_collective()

    ranks.run(job)
    assert reports.all == []


@on_two_gloo_ranks
@pytest.mark.parametrize("is_async", [False, True])
def test_nor_are_those_for_messages(ranks, reports, is_async):
    def job():
        for _ in range(25):
            if world().rank == 1:
                time.sleep(LONG / 25)
                dist.send(torch.ones(1), 0)
            elif is_async:
                dist.irecv(torch.ones(1), 1).wait()
            else:
                dist.recv(torch.ones(1), 1)

    ranks.run(job)
    assert reports.all == []


@pytest.mark.ranks(backends=["gloo", "nccl", "horovod"], max_size=2)
def test_an_asynchronous_operation_is_no_wait(ranks, reports):
    def start():
        number = torch.ones(1, device=world().device)
        if world().backend != "horovod":
            return dist.all_reduce(number, async_op=True).wait
        import horovod.torch as hvd

        handle = hvd.allreduce_async(number, name="early")
        return lambda: hvd.synchronize(handle)

    def job():
        finish = start() if world().rank == 0 else None
        time.sleep(LONG)
        world().barrier()
        (finish or start())()

    ranks.run(job)
    assert reports.all == []


@on_three_gloo_ranks
def test_a_pending_operation_closes_no_circle(ranks, reports):
    """Rank 0 seems to wait for rank 1, which waits for rank 0. But rank 0 is waiting for rank 2."""

    def job():
        pair, number = dist.new_group([0, 1]), torch.ones(1)
        if world().rank == 0:
            early = dist.all_reduce(number, group=pair, async_op=True)
            dist.irecv(torch.ones(1), 2).wait()
            resolve(pair).barrier()
            early.wait()
        elif world().rank == 1:
            resolve(pair).barrier()
            dist.all_reduce(number, group=pair)
        else:
            reports.block(2)
            dist.send(number, 0)
        return number.item()

    with pytest.warns(LateRankWarning):
        assert ranks.run(job) == [2, 2, 1]
    assert all("The wait goes on" in report for report in reports.all)


@on_two_gloo_ranks
@pytest.mark.parametrize("file", ["train.py", "/lib/site-packages/project/train.py"])
def test_nor_does_a_wait_that_another_thread_will_end(ranks, reports, file):
    def job():
        if world().rank == 0:
            dist.barrier()
            return world().barrier()
        code = compile("lambda: (reports.block(2), dist.barrier())", file, "eval")
        later = eval(code, {"__name__": "project", "reports": reports, "dist": dist})
        helper = threading.Thread(target=later, daemon=True)
        helper.start()
        world().barrier()
        return helper.join()

    with pytest.warns(LateRankWarning):
        ranks.run(job)
    assert all("The wait goes on" in report for report in reports.all)


@on_two_gloo_ranks
def test_a_variable_named_wait_is_no_wait(ranks, reports):
    def job():
        wait = LONG
        time.sleep(wait)

    ranks.run(job)
    assert reports.all == []


@on_two_gloo_ranks
def test_operations_that_finished_out_of_order_are_not_pending(ranks, reports):
    class SlowFile(io.BytesIO):
        flush = staticmethod(partial(time.sleep, LONG))

    def job():
        for work in [dist.all_reduce(torch.ones(size), async_op=True) for size in (20_000_000, 1)]:
            work.wait()
        dist.monitored_barrier()
        torch.save(1, SlowFile(), _use_new_zipfile_serialization=False)

    ranks.run(job)
    assert reports.all == []


@on_three_gloo_ranks
def test_a_subgroup_works_while_the_other_rank_is_busy(ranks, reports):
    def job():
        pair = dist.new_group([0, 1])
        for _ in range(25):
            time.sleep(LONG / 25)
            if world().rank < 2:
                dist.all_reduce(torch.ones(1), group=pair)
                resolve(pair).barrier()

    ranks.run(job)
    assert reports.all == []


def test_a_long_save(ranks, reports):
    def job():
        trainer, saved = trainer_of(backward), []
        checkpoint = Checkpoint({"model": trainer.model}, lambda *_: saved.append(time.sleep(2 * LONG)))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), checkpoint)
        trainer.run(range(2))
        return len(saved)

    assert ranks.run(job)[0] == 1
    assert reports.all == []


class SlowToLoad:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        time.sleep(LONG * world().rank)


@pytest.mark.ranks(max_size=2)
def test_a_long_resume(ranks, reports):
    def job(epochs):
        trainer = trainer_of(backward)
        Checkpoint({"trainer": trainer, "slow": SlowToLoad()}, reports.folder / "run", resume=True).attach(
            trainer
        )
        return trainer.run(range(2), max_epochs=epochs).iteration

    assert [ranks.run(job, epochs) for epochs in (1, 2)] == [[2, 2], [4, 4]]
    assert reports.all == []


@on_two_gloo_ranks
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_have_no_watchdog_and_leave_the_ranks_own(ranks, reports):
    def job():
        if (child := os.fork()) == 0:
            time.sleep(LONG)
            os._exit(0)
        assert os.wait() == (child, 0)
        loader = DataLoader(range(4), **forked(2, collate_fn=lambda _: str(threading.enumerate())))
        threads = "".join(loader)
        if world().rank == 1:
            assert reports.all == []
            reports.block()
        dist.barrier()
        return threads

    assert all("MainThread" in threads and "instep" not in threads for threads in ranks.run(job))
    assert len(reports.all) == 1


@on_two_gloo_ranks
def test_it_keeps_no_tensor_alive(ranks, reports):
    def wait_with_a_tensor():
        tensor = torch.ones(1)
        dist.all_reduce(tensor.clone())
        return weakref.ref(tensor)

    def job():
        gc.disable()
        try:
            if world().rank == 1:
                reports.block()
            tensor = wait_with_a_tensor()
            time.sleep(0.5)
            return tensor() is None
        finally:
            gc.enable()

    assert ranks.run(job) == [True, True]
