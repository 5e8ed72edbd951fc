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
FLOAT_SUM = (torch.tensor(0.0), "sum")
SUMS = {"total": FLOAT_SUM, "count": (torch.tensor(0), "sum")}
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
    self.best = max(getattr(self, "best", 0), self.total)
    return self.best


def count_lengths(self, x):
    total = torch.nn.functional.pad(self.total, (0, max(len(x) - len(self.total), 0)))
    total[len(x) - 1] += 1
    return {"total": total}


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
    "a slow moving average": (
        EARLIER,
        lambda: own(lambda self, x: {"total": 0.99999 * self.total + x.sum()}),
    ),
    "a running mean of tiny values": (
        EARLIER,
        lambda: own(lambda self, x: add(self, 1e-9 * x / (self.count + 1))),
    ),
    "a limit on a float count": (
        EARLIER,
        lambda: own(
            lambda self, x: add(self, x) if self.count < 5000 else {}, states=dict.fromkeys(SUMS, FLOAT_SUM)
        ),
    ),
    "a setting that is summed": (
        EARLIER,
        lambda: own(
            lambda self, x: add(self, x - self.centre),
            states=dict.fromkeys(SUMS, FLOAT_SUM) | {"centre": (torch.tensor(0.5), "sum")},
        ),
    ),
    "a histogram that grows": (
        "the shapes [1], [2], [3]",
        lambda: own(count_lengths, states={"total": (torch.zeros(1), "sum")}),
    ),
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
    "the best result, in a new attribute": ("compute changes 'best'", lambda: own(add, note_best)),
    "the best result so far": ("compute changes 'best'", lambda: own(add, note_best, best=0)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_raised_on_all_ranks(fault):
    reason, build = FAULTS[fault]
    errors = launch(lambda: error_of(on_three_ranks, from_torchmetrics(build())), backend="threads", nprocs=3)
    assert errors == [errors[0]] * 3
    assert errors[0].startswith("TypeError: from_torchmetrics cannot merge Own: ")
    assert reason in errors[0]


def test_a_branch_that_one_batch_reaches_is_tried():
    metric = from_torchmetrics(own(lambda self, x: {"total": self.total * (len(x) != 3) + x.sum()}))
    for batch in BATCHES:
        metric.update(batch)
    with pytest.raises(TypeError, match=EARLIER):
        metric.compute()


def weigh_by_cache(self, x):
    self.weight = torch.tensor(3.0) if self.weight is None else self.weight
    return add(self, x * self.weight)


def note_result(self):
    self.last = self.total / self.count
    return self.last


def add_one_by_one(self, x):
    terms = x.repeat(50_000)
    self.total.index_add_(0, torch.zeros(len(terms), dtype=torch.int64), terms)


def with_the_first_shape(combine):
    def update(self, x):
        own = torch.stack([x.min(), x.max()])
        return {"total": combine(self.total, own) if self.total.numel() else own}

    return update


def score_each_batch(self, x):
    self.inner.update(x)
    score = self.inner.compute()
    self.inner.reset()
    return add(self, score[None])


SOUND = {
    "a note of the result": lambda: own(add, note_result, last=None),
    "terms that are added one by one": lambda: own(add_one_by_one, states={"total": (torch.zeros(1), "sum")}),
    "a sum without a shape": lambda: own(
        with_the_first_shape(torch.add), states={"total": (torch.empty(0), "sum")}
    ),
    "a maximum without a shape": lambda: own(
        with_the_first_shape(torch.maximum), states={"total": (torch.empty(0), "max")}
    ),
    "a metric that is reset after each batch": lambda: own(score_each_batch, inner=torchmetrics.MaxMetric()),
    "a metric that is called": lambda: own(
        lambda self, x: add(self, self.inner(x)[None]),
        lambda self: (self.total, self.inner.compute()),
        inner=torchmetrics.SumMetric(),
    ),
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_class_gives_its_plain_result(name):
    plain = SOUND[name]()
    for batch in BATCHES:
        plain.update(batch)
    results = launch(lambda: on_three_ranks(from_torchmetrics(SOUND[name]())), backend="threads", nprocs=3)
    torch.testing.assert_close(results, [plain.compute()] * 3, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
def test_a_called_metric_that_keeps_its_inputs_keeps_them_once():
    def build():
        inner = torchmetrics.ConcordanceCorrCoef()
        return own(
            lambda self, x: self.inner(x, x * x) is None, lambda self: self.inner.compute(), inner=inner
        )

    plain, bridged = build(), from_torchmetrics(build())
    for batch in BATCHES[:2]:
        plain.update(batch)
        bridged.update(batch)
    torch.testing.assert_close(bridged.compute(), plain.compute())


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (lambda self, x: {"total": self.total + 1}, 3),
        # It cannot take an empty batch.
        (lambda self, x: {"total": self.total + x.max()}, 2),
        (lambda self, x: with_the_first_shape(torch.add)(self, x) if len(x) else {}, [1, 2]),
    ],
)
def test_a_users_class_sees_empty_batches(update, expected):
    default = torch.empty(0) if isinstance(expected, list) else torch.tensor(0.0)
    metric = from_torchmetrics(own(update, states={"total": (default, "sum")}))
    for batch in (torch.empty(0), BATCHES[0], torch.empty(0)):
        metric.update(batch)
    assert (metric.compute().tolist(), metric.num_samples) == (expected, 2)


class PearsonAndSum(torchmetrics.PearsonCorrCoef):
    def __init__(self):
        super().__init__()
        self.inner = torchmetrics.SumMetric()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (PearsonAndSum, "each batch twice"),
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
