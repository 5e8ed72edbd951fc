"""Results for subgroups, and the gaps between them."""

from functools import partial

import data
import torch
import torchmetrics.classification as tm
from libraries import NO_CHECKS, both, namesakes, peer
from row import LARGE, SMALL, Row, by

_GROUPS = [0, 1, 2, 3]


def rows(device):
    for size, shape, updates in (SMALL, (64, 10), 500), (LARGE, (256, 1000), 40):
        uses = namesakes("fairness.SelectionRate", device)
        yield Row("SelectionRate", by(*shape), size, partial(data.scores, *shape), uses, updates)
    for size, batch, updates in (SMALL, 64, 500), (LARGE, 65536, 10):
        for name, uses in _uses(device):
            work = f"binary labels in {len(_GROUPS)} subgroups, {batch:,}"
            yield Row(name, work, size, partial(_draw, batch), uses, updates)


def _uses(device):
    def rates(result):
        return peer(tm.BinaryGroupStatRates(len(_GROUPS), **NO_CHECKS), device, result=result)

    def of_accuracy(name):
        return both(lambda package: getattr(package.fairness, name)(package.Accuracy(device=device), _GROUPS))

    yield "SubgroupMetric", [*of_accuracy("SubgroupMetric"), rates(_accuracies)]
    yield "SubgroupDifference", [*of_accuracy("SubgroupDifference"), rates(_gap_in_accuracy)]
    for name, gap in (
        ("SubgroupAccuracyDifference", _gap_in_accuracy),
        ("DemographicParityDifference", _gap_in_ones),
    ):
        yield name, [*namesakes(f"fairness.{name}", device, groups=_GROUPS), rates(gap)]


def _draw(size):
    return *data.labels(2, size), torch.randint(len(_GROUPS), (size,))


# torchmetrics gives each subgroup's shares of true and false positives, and of true and false negatives.


def _accuracies(rates):
    return {group: sum(rates[f"group_{group}"][::2]) for group in _GROUPS}


def _gap_in_accuracy(rates):
    return _gap(_accuracies(rates).values())


def _gap_in_ones(rates):
    return _gap([sum(shares[:2]) for shares in rates.values()])


def _gap(values):
    return max(values) - min(values)
