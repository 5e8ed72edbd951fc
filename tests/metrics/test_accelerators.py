"""What crosses between the host and a device, and when. Most of it runs on a simulated one."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Engine
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from instep.metrics import (
    Accuracy,
    EpochMetric,
    Fbeta,
    Loss,
    MeanAbsoluteError,
    MeanSquaredError,
    MetricGroup,
    RunningAverage,
    VariableAccumulation,
)
from instep.metrics.statistics import samples

from catalogue import assert_close, seeded

SCORES, LABELS = torch.randn(12, 4, generator=seeded(0)), torch.arange(12) % 4
ON_CUDA = pytest.mark.ranks(backends=["nccl"], max_size=1)


def _is_on_device(value):
    return value.is_meta if isinstance(value, torch.Tensor) else value == torch.device("meta")


class SimulatedDevice(TorchDispatchMode):
    """Meta tensors whose values are kept aside. A read that does not block takes place at `catch_up`.

    Attributes:
        operations: Those on the device, views aside.
        waits: Reads, and copies that block.
        pinned: The tensors of the host that count as pinned.
    """

    def __init__(self):
        super().__init__()
        self.operations = self.waits = 0
        self.pinned = []
        self._values, self._queue = {}, []

    def is_pinned(self, tensor):
        return any(tensor.untyped_storage()._cdata == each.untyped_storage()._cdata for each in self.pinned)

    def catch_up(self):
        while self._queue:
            destination, source = self._queue.pop(0)
            destination.numpy()[:] = source.numpy()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.is_pinned.default:
            return self.is_pinned(args[0])
        if not any(map(_is_on_device, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        # In inference mode `to`, `reshape` and the like arrive whole, and may or may not copy.
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        self.operations += 1
        real = func(*tree_map(self._on_host, args), **tree_map(self._on_host, kwargs))
        if func is torch.ops.aten._local_scalar_dense.default:
            self.waits += 1
            return real
        if func is torch.ops.aten._to_copy.default:
            device, blocks = kwargs.get("device", args[0].device), not kwargs.get("non_blocking")
            self.waits += blocks and device != args[0].device
            assert blocks or not self.is_pinned(args[0]), "The device would read the caller's pinned memory"
            if device.type == "cpu":
                if not blocks:
                    self._queue.append((late := torch.zeros_like(real), real))
                return real if blocks else late
        result = func(*args, **kwargs)
        for placeholder, values in zip(tree_leaves(result), tree_leaves(real), strict=True):
            self._on_host(placeholder).copy_(values.clone())
        return result

    def _on_host(self, value):
        if not _is_on_device(value):
            return value
        if not isinstance(value, torch.Tensor):
            return torch.device("cpu")
        storage = value.untyped_storage()
        if storage._cdata not in self._values:
            self._values[storage._cdata] = storage, torch.UntypedStorage(storage.nbytes())
        place = value.storage_offset(), value.shape, value.stride()
        return torch.empty(0, dtype=value.dtype).set_(self._values[storage._cdata][1], *place)


def placed(output, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), output)


def of_output(**options):
    return lambda: RunningAverage(output_transform=lambda output: output, **options)


def errors():
    return MetricGroup({"mae": MeanAbsoluteError(), "mse": MeanSquaredError()})


STEPS = {
    "loss": (of_output(), SCORES[0, 0]),
    "loss with device=": (of_output(device="meta"), SCORES[0, 0]),
    "loss of inf": (of_output(), torch.tensor(math.inf)),
    "loss and size": (of_output(), (SCORES[0, 0], 12)),
    "loss and size as a tensor": (of_output(), (SCORES[0, 0], LABELS.sum())),
    "every other": (of_output(every=2), SCORES[0, 0]),
    "vector": (of_output(), SCORES[0]),
    "per sample": (of_output(per_sample=True), SCORES[:, 0]),
    "Accuracy": (lambda: RunningAverage(Accuracy()), (SCORES, LABELS)),
    "Fbeta": (lambda: RunningAverage(Fbeta(1)), (SCORES, LABELS)),
    "Loss": (lambda: RunningAverage(Loss(torch.nn.functional.l1_loss)), (SCORES, SCORES * 3)),
    "group": (lambda: RunningAverage(errors()), (SCORES, SCORES * 3)),
}


@pytest.mark.parametrize(("make", "output"), STEPS.values(), ids=STEPS)
def test_a_step_of_a_running_average_reads_once(make, output):
    def run(output, steps):
        engine = Engine(lambda _, batch: batch)
        (metric := make()).attach(engine, "average")
        return engine.run([output] * steps).metrics["average"], steps // metric._every + (metric._every > 1)

    with SimulatedDevice() as device:
        on_device = placed(output, "meta")
        device.operations = device.waits = 0
        result, meetings = run(on_device, 4)
    assert device.waits == meetings
    assert device.operations <= 120 * meetings
    assert_close(result, run(output, 4)[0], 0, typed=True)


def total_error(y_pred, y):
    return (y_pred.double() - y).abs().sum().item(), y_pred.tolist()


def test_kept_samples_leave_the_device_in_pieces_without_a_wait(monkeypatch):
    device, has_caught_up = SimulatedDevice(), [False]

    def query():
        if has_caught_up[0]:
            device.catch_up()
        return has_caught_up[0]

    def synchronize():
        device.waits += not has_caught_up[0]
        device.catch_up()

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=query, synchronize=synchronize))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stream)
    monkeypatch.setattr(samples, "_bytes_on_device", lambda column: column.nbytes * column.is_meta)
    monkeypatch.setattr(samples, "_MOST_BYTES_ON_DEVICE", 200)
    outputs = [(SCORES[:, 0] + step, SCORES[:, 1]) for step in range(23)]
    metric, expected = (EpochMetric(total_error, order="value") for _ in range(2))
    with device:
        on_device, device.waits = placed(outputs, "meta"), 0
        for step, output in enumerate(on_device):
            has_caught_up[0] = step < 12
            metric.update(output)
            metric._feed.fold_held()
            kept = metric._rank_state._running["samples", samples.Samples]
            assert sum(column.nbytes for piece in kept.newest for column in piece) < 200
            assert len(kept.on_their_way) <= 1 or not has_caught_up[0]
        assert device.waits == 0
        results = [copy.deepcopy(metric).compute(), metric.compute(), metric.compute()]
    for output in outputs:
        expected.update(output)
    assert results == [expected.compute()] * 3


def test_variable_accumulation_makes_no_copy_that_blocks():
    with SimulatedDevice() as device:
        metric, values, device.waits = VariableAccumulation(torch.add), SCORES[0].to("meta"), 0
        for output in (2.0, values, SCORES[1], 3, values):
            metric.update(output)
        assert device.waits == 0
        total, count = metric.compute()
    assert count == 5
    assert torch.equal(total, 2.0 + SCORES[0].double() + SCORES[1] + 3 + SCORES[0])


def with_host_inputs(scores, targets, size):
    """Metrics that have had a batch which was partly on the host. The large one is not held back."""
    metrics = MeanAbsoluteError(), MeanAbsoluteError(), Loss(lambda x, _: x.sum(), batch_size=lambda _: size)
    metrics[0].update((scores[:4], targets[:4]))
    metrics[1].update([scores, targets])
    metrics[2].update((scores, scores))
    with_tuple = MeanAbsoluteError()
    with_tuple.update((scores, targets))
    return [*metrics, with_tuple]


def test_the_device_never_reads_the_callers_pinned_memory():
    targets, size = torch.ones(1 << 18), torch.tensor(3)
    with SimulatedDevice() as device:
        scores, device.waits, device.pinned = torch.zeros(1 << 18, device="meta"), 0, [targets, size]
        metrics = with_host_inputs(scores, targets, size)
        assert device.waits == 0
        assert [metric.compute() for metric in metrics] == [1, 1, 0, 1]


def without_waiting(work):
    torch.cuda.set_sync_debug_mode("error")
    try:
        return work()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@ON_CUDA
def test_a_pinned_input_may_be_reused_at_once_on_cuda(ranks):
    def job():
        scores = torch.zeros(1 << 18, device="cuda")
        targets, size = torch.ones(1 << 18).pin_memory(), torch.tensor(3).pin_memory()
        # The device is still busy when the host overwrites them.
        torch.cuda._sleep(1 << 30)
        metrics = without_waiting(lambda: with_host_inputs(scores, targets, size))
        targets.fill_(9)
        size.fill_(-1)
        return [metric.compute() for metric in metrics]

    assert ranks.run(job) == [[1, 1, 0, 1]]


@ON_CUDA
def test_kept_samples_do_not_fill_cuda(ranks):
    def job():
        metric, values = EpochMetric(lambda y_pred, y: int(y.sum())), torch.ones(1 << 20, device="cuda").int()
        before = torch.cuda.memory_allocated()
        without_waiting(lambda: [metric.update((values, values)) for _ in range(16)])
        return torch.cuda.memory_allocated() - before < 32 << 20, metric.compute()

    assert ranks.run(job) == [(True, 16 << 20)]


@ON_CUDA
def test_variable_accumulation_never_waits_for_cuda(ranks):
    def job():
        metric, values = VariableAccumulation(torch.add), torch.ones(2, device="cuda")
        without_waiting(lambda: [metric.update(each) for each in (2.0, values, torch.ones(2), values)])
        return metric.compute()[0].tolist()

    assert ranks.run(job) == [[5, 5]]
