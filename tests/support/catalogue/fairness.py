import numpy as np
import torch
from sklearn import metrics as sk

from catalogue import Row, seeded
from catalogue.core import binary, multiclass, positive

GROUPS = [2, 0, 1]


def with_subgroups(data):
    return lambda: (*data(), torch.randint(3, (41,), generator=seeded(7)))


def by_subgroup(function):
    return lambda p, y, labels: {group: function(p[labels == group], y[labels == group]) for group in GROUPS}


def gap_in(function):
    return lambda *columns: np.ptp(list(by_subgroup(function)(*columns).values()), axis=0).max()


def accuracy(scores, y):
    return sk.accuracy_score(y, scores.argmax(1))


def shares_of_classes(scores, y):
    return np.eye(4)[scores.argmax(1)].mean(0)


def shares_of_0_and_1(y_pred, y):
    return np.array([1 - y_pred.mean(), y_pred.mean()])


def shares_of_labels(y_pred, y):
    return y_pred.mean((0, 2))


def of_subgroups(name, options, make, data, reference, **traits):
    """As in any wrapper, the state is on the host. One sample is of one subgroup, and so has no result."""
    traits |= {"reads_values": True, "has_sample_results": False}
    return Row(name, options, make, with_subgroups(data), reference, **traits)


ROWS = [
    Row("SelectionRate", "multiclass", lambda m: m.fairness.SelectionRate(), multiclass, shares_of_classes),
    Row(
        "SelectionRate",
        "binary",
        lambda m: m.fairness.SelectionRate(),
        binary(),
        shares_of_0_and_1,
        splits=False,
    ),
    Row(
        "SelectionRate",
        "multilabel",
        lambda m: m.fairness.SelectionRate(is_multilabel=True),
        binary(3, 2),
        shares_of_labels,
        splits=False,
    ),
    of_subgroups(
        "SubgroupMetric",
        "",
        lambda m: m.fairness.SubgroupMetric(m.MeanAbsoluteError(), GROUPS),
        positive(),
        by_subgroup(sk.mean_absolute_error),
    ),
    of_subgroups(
        "SubgroupDifference",
        "",
        lambda m: m.fairness.SubgroupDifference(m.MeanSquaredError() ** 0.5, GROUPS),
        positive(),
        gap_in(sk.root_mean_squared_error),
    ),
    of_subgroups(
        "SubgroupAccuracyDifference",
        "",
        lambda m: m.fairness.SubgroupAccuracyDifference(GROUPS),
        multiclass,
        gap_in(accuracy),
    ),
    of_subgroups(
        "DemographicParityDifference",
        "",
        lambda m: m.fairness.DemographicParityDifference(GROUPS),
        multiclass,
        gap_in(shares_of_classes),
    ),
]
