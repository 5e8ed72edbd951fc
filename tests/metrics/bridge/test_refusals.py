"""A user's own class of torchmetrics is merged rightly, or is refused."""

import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from torchmetrics.wrappers import Running

from instep.distributed import launch, local, world
from instep.metrics import BySlice, from_torchmetrics

from helpers import error_of
from torchmetrics_cases import Features

BATCHES = [torch.tensor(each) for each in ([1.0, 2.0], [7.0, -3.0, 0.5], [4.0], [2.5, 9.0])]
SUMS = {"total": (torch.tensor(0.0), "sum"), "count": (torch.tensor(0), "sum")}
LIST = {"rows": ([], "cat")}


def own(update, compute=lambda self: self.total, states=SUMS, **attributes):
    """A metric of a new class. `update` may return the attributes that it sets."""

    class Own(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            for name, (default, reduction) in states.items():
                self.add_state(name, default.clone() if torch.is_tensor(default) else [], reduction)
            for name, value in attributes.items():
                setattr(self, name, value)

        def update(self, x):
            for name, value in (update(self, x) or {}).items():
                setattr(self, name, value)

        def compute(self):
            return compute(self)

    return Own()


def add(self, x):
    return {"total": self.total + x.sum(), "count": self.count + len(x)}


def joined(self):
    return torch.cat(self.rows)


def on_three_ranks(metric):
    """The last has no batch."""
    for batch in BATCHES[world().rank :: 2] if world().rank < 2 else ():
        metric.update(batch)
    return metric.compute()


def note_best(self):
    self.best = max(self.best, self.total)
    return self.best


def with_a_list_in_its_class():
    metric = own(lambda self, x: self.seen.append(x), lambda self: len(self.seen))
    type(metric).seen = []
    return metric


NO_STATE, EARLIER, RANDOM = (
    "'seen', which is no state",
    "depends on earlier batches",
    "another value each time",
)
FAULTS = {
    "a counter": (NO_STATE, lambda: own(lambda self, x: {"seen": self.seen + 1}, seen=0)),
    "a counter of some batches": (
        NO_STATE,
        lambda: own(lambda self, x: {"seen": self.seen + 1} if len(x) == 1 else {}, seen=0),
    ),
    "the last batch": (NO_STATE, lambda: own(lambda self, x: {"seen": x})),
    "the first batch": (
        NO_STATE,
        lambda: own(lambda self, x: {"seen": self.seen or x.sum().item()}, seen=None),
    ),
    "a list": (NO_STATE, lambda: own(lambda self, x: self.seen.append(x), seen=[])),
    "a list of some batches": (
        NO_STATE,
        lambda: own(lambda self, x: self.seen.append(1) if len(x) == 1 else None, seen=deque()),
    ),
    "a list in the class": (NO_STATE, with_a_list_in_its_class),
    "a set": (NO_STATE, lambda: own(lambda self, x: self.seen.update(x.tolist()), seen=set())),
    "a tensor": (NO_STATE, lambda: own(lambda self, x: {"seen": self.seen.add_(1)}, seen=torch.zeros(9999))),
    "an object": (
        NO_STATE,
        lambda: own(lambda self, x: self.seen.rows.append(x), seen=SimpleNamespace(rows=[])),
    ),
    "a network that learns": (
        "buffers of the network 'norm'",
        lambda: own(lambda self, x: add(self, self.norm(x.repeat(2)[:, None])), norm=torch.nn.BatchNorm1d(1)),
    ),
    "a moving average": (EARLIER, lambda: own(lambda self, x: {"total": 0.99 * self.total + x.sum()})),
    "an overwritten sum": (EARLIER, lambda: own(lambda self, x: {"total": x.sum()})),
    "a limit on the count": (EARLIER, lambda: own(lambda self, x: add(self, x) if self.count < 5000 else {})),
    "the number of the batch": (EARLIER, lambda: own(lambda self, x: add(self, x * self.update_count))),
    "a maximum that is summed": (
        EARLIER,
        lambda: own(lambda self, x: {"total": self.total.maximum(x.max())}),
    ),
    "a sum that is a maximum": (
        EARLIER,
        lambda: own(add, states=SUMS | {"total": (torch.tensor(0.0), "max")}),
    ),
    "a sum that is averaged": (
        EARLIER,
        lambda: own(add, states=SUMS | {"total": (torch.tensor(0.0), "mean")}),
    ),
    "the last hundred": (
        EARLIER,
        lambda: own(lambda self, x: {"rows": [*self.rows, x][-100:]}, joined, LIST),
    ),
    "steps between batches": (
        EARLIER,
        lambda: own(
            lambda self, x: self.rows.append(x - self.rows[-1][-1] if self.rows else x), joined, LIST
        ),
    ),
    "a mean of batches": (
        "'total' differs between batches",
        lambda: own(lambda self, x: {"total": x.mean()}, states={"total": (torch.tensor(0.0), "mean")}),
    ),
    "objects in a list": ("holds a set", lambda: own(lambda self, x: self.rows.append({1}), joined, LIST)),
    "torch's noise": (RANDOM, lambda: own(lambda self, x: add(self, x + torch.rand(len(x))))),
    "Python's noise": (RANDOM, lambda: own(lambda self, x: add(self, x + random.random()))),
    "a random result": ("another result each time", lambda: own(add, lambda self: torch.rand(4))),
    "the best result so far": ("compute changes 'best'", lambda: own(add, note_best, best=0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_raised_on_all_ranks(fault):
    reason, build = FAULTS[fault]
    errors = launch(lambda: error_of(on_three_ranks, from_torchmetrics(build())), backend="threads", nprocs=3)
    assert errors == [errors[0]] * 3
    assert errors[0].startswith("TypeError: from_torchmetrics cannot merge Own: ")
    assert reason in errors[0]


def weigh_by_cache(self, x):
    self.weight = torch.tensor(3.0) if self.weight is None else self.weight
    return add(self, x * self.weight)


SOUND = {
    "a default that is not 0": lambda: own(add, states=SUMS | {"total": (torch.tensor(100.0), "sum")}),
    "a mean over the updates": lambda: own(add, lambda self: self.total / self.update_count),
    "extremes": lambda: own(
        lambda self, x: {"low": self.low.minimum(x.min()), "high": self.high.maximum(x.max().long() + 2**60)},
        lambda self: (self.low, self.high),
        {"low": (torch.tensor(0.0), "min"), "high": (torch.tensor(0), "max")},
    ),
    "a tensor that grows": lambda: own(
        lambda self, x: {"rows": torch.cat([self.rows, x])},
        lambda self: self.rows.median(),
        {"rows": (torch.empty(0), "cat")},
    ),
    "a list of plain values": lambda: own(
        lambda self, x: self.rows.extend((str(each), each) for each in x.tolist()),
        lambda self: max(self.rows)[1],
        {"rows": ([], None)},
    ),
    "a compute that changes its states": lambda: own(
        lambda self, x: self.rows.append(x.clone()),
        lambda self: sum(row.mul_(2).sum() for row in self.rows),
        LIST,
    ),
    "a constant that update makes": lambda: own(
        weigh_by_cache, lambda self: self.total / self.weight, weight=None
    ),
    "metrics in a plain list": lambda: own(
        lambda self, x: self.inner[0].update(x),
        lambda self: self.inner[0].compute(),
        {},
        inner=[torchmetrics.MeanMetric()],
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_class_gives_its_plain_result(name):
    plain = SOUND[name]()
    for batch in BATCHES:
        plain.update(batch)
    results = launch(lambda: on_three_ranks(from_torchmetrics(SOUND[name]())), backend="threads", nprocs=3)
    torch.testing.assert_close(results, [plain.compute()] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: own(add, states={"total": (torch.zeros(()), torch.prod)}), "by the function prod"),
        (lambda: own(add, states={"rows": ([], "sum")}), "'rows' is reduced by sum"),
        (lambda: own(add, states={"total": (torch.tensor(0j), "sum")}), "is complex"),
        (lambda: FrechetInceptionDistance(Features(), reset_real_features=False), "reset keeps"),
        (lambda: KernelInceptionDistance(Features(), reset_real_features=False), "reset keeps"),
        (lambda: torchmetrics.MetricCollection([Running(torchmetrics.SumMetric())]), "came last"),
        (lambda: torchmetrics.SumMetric, "got the class SumMetric"),
        (lambda: torch.nn.MSELoss(), "takes a Metric or a MetricCollection"),
    ],
)
@pytest.mark.filterwarnings("ignore:Metric `Kernel")
def test_what_shows_without_a_batch_is_refused_at_once(build, reason):
    with pytest.raises(TypeError, match=reason):
        from_torchmetrics(build())


def test_a_refusal_is_no_missing_slice_and_outlasts_reset():
    metric = BySlice(from_torchmetrics(FAULTS["a moving average"][1]()), by=1)
    for _ in range(2):
        metric.reset()
        metric.update((BATCHES[0], ["a", "b"]))
        with pytest.raises(TypeError, match=EARLIER):
            metric.compute()


def test_a_process_group_must_be_given_as_the_group():
    metric = torchmetrics.SumMetric(process_group=(each for each in "cannot be copied"))
    with pytest.raises(ValueError, match="Pass it as group="):
        from_torchmetrics(metric)
    bridged = from_torchmetrics(metric, group=local())
    bridged.update(BATCHES[0])
    assert bridged.compute() == 3
