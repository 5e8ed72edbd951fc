import time
from types import SimpleNamespace

import pytest
import torch

from instep.distributed import eval_loader, launch, parallelize, world
from instep.distributed.backends.gradients import Averaging
from instep.distributed.backends.xla.gradients import GraphAverager
from instep.metrics import Accuracy, FractionalBias, Loss, MeanSquaredError

from helpers import error_of, on_device, run_python

pytestmark = pytest.mark.ranks(backends=["xla"])


def test_updates_neither_compile_nor_transfer_after_warm_up(ranks):
    def job():
        from torch_xla.debug import metrics as counters

        def compilations_and_transfers():
            import torch_xla

            torch_xla.sync(wait=True)
            # The counters belong to the process, so every replica must be at rest while they are read.
            world().barrier()
            time.sleep(0.3)
            counts = [
                (counters.metric_data(name) or [0])[0] for name in ("CompileTime", "TransferFromDeviceTime")
            ]
            time.sleep(0.3)
            return counts

        classes, values = (
            [Accuracy(), Loss(torch.nn.functional.cross_entropy)],
            [FractionalBias(), MeanSquaredError()],
        )
        data = torch.utils.data.TensorDataset(
            torch.ones(40 * 4 * world().size, 3), torch.zeros(40 * 4 * world().size).long()
        )

        def epoch():
            for scores, labels in eval_loader(data, 4):
                for metric in classes:
                    metric.update((scores * 2, labels))
                for metric in values:
                    metric.update((scores[:, 0], scores[:, 1] * 3))

        epoch()
        compilations_and_transfers()
        before, at_rest = compilations_and_transfers(), compilations_and_transfers()
        epoch()
        after = compilations_and_transfers()
        barrier_alone = [b - a for a, b in zip(before, at_rest, strict=True)]
        return (
            before[0],
            barrier_alone,
            [b - a for a, b in zip(at_rest, after, strict=True)],
            values[0].compute(),
        )

    for compiled, barrier_alone, with_updates, bias in ranks.run(job):
        assert compiled > 0
        assert barrier_alone == with_updates == [0, ranks.size]
        assert bias == 1


def test_metrics_lose_nothing_to_float32(ranks):
    def job():
        metric = MeanSquaredError()
        metric.update((on_device([0.0, 0.0]), on_device([4097.0, 1.0 + world().rank])))
        return metric.compute()

    squares = sum(4097**2 + (1 + rank) ** 2 for rank in range(ranks.size))
    assert ranks.run(job) == [squares / (2 * ranks.size)] * ranks.size


def test_replicas_draw_their_own_dropout_masks_whatever_they_exchange(ranks):
    def masks(exchange):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.PReLU())
        model, _ = parallelize(model, torch.optim.SGD(model.parameters(), lr=1))
        if exchange:
            world().broadcast("x" * 9000)
        return tuple(model(on_device([1.0] * 64)).tolist())

    plain = ranks.run(masks, False)
    assert len(set(plain)) == ranks.size
    assert ranks.run(masks, True) == plain


def test_sparse_gradients_are_refused_with_the_cure(ranks):
    def job():
        model = torch.nn.EmbeddingBag(3, 2, sparse=True)
        return error_of(parallelize, model, torch.optim.SGD(model.parameters()))

    assert all("sparse=False" in error for error in ranks.run(job))


def test_a_tpus_all_reduce_gets_the_same_gradients_from_all_replicas(ranks):
    """XLA's own all-reduce aborts on CPU replicas, so the exchange stands in for it."""

    def all_reduce(_, tensors, scale):
        for tensor, total in zip(tensors, world().all_reduce(tensors), strict=True):
            tensor.copy_(total * scale)

    def job():
        used, unused = (on_device([0.0]).requires_grad_() for _ in range(2))
        if world().rank == 1:
            used.grad = on_device([3.0 * world().size])
        averaging = Averaging(world().all_gather, reproducible=False, find_unused_parameters=True)
        xm = SimpleNamespace(REDUCE_SUM="sum", all_reduce=all_reduce)
        GraphAverager(averaging, xm, world().size).finish({used: 0, unused: 1})
        return used.grad.item(), unused.grad

    assert ranks.run(job) == [(3, None)] * ranks.size


@pytest.mark.slow
@pytest.mark.ranks(max_size=2)
def test_a_replica_that_is_20_seconds_late_does_not_kill_the_job(ranks):
    def job():
        time.sleep(20 * world().rank)
        return world().all_reduce(1)

    assert ranks.run(job) == [ranks.size] * ranks.size


@pytest.mark.slow
@pytest.mark.ranks(max_size=2)
def test_the_first_item_is_over_before_replicas_can_race_for_it(ranks):
    def job():
        from torch_xla.debug.metrics import executed_fallback_ops

        return executed_fallback_ops()

    # In a new process, since an earlier test's job may have called item().
    assert launch(job, backend="xla", nprocs=ranks.size) == [["aten::_local_scalar_dense"]] * ranks.size


@pytest.mark.slow
@pytest.mark.ranks(min_size=3)
def test_finds_a_job_that_torch_xla_launched(ranks, tmp_path):
    (tmp_path / "job.py").write_text("""
import torch_xla
from instep.distributed import world

def job(index):
    print(f"{world().rank == index} {world().backend} {world().all_reduce(index)}\\n", end="")

if __name__ == "__main__":
    torch_xla.launch(job)
""")
    assert run_python(tmp_path / "job.py", env={"CPU_NUM_DEVICES": "3"}) == "True xla 3\n" * 3
