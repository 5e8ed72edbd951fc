import math
import warnings

import pytest
import torch

from instep.distributed import world
from instep.metrics import EpochMetric
from instep.metrics.epoch_metric import EpochMetricWarning

from helpers import error_of, on_device


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def both_as_lists(y_pred, y):
    return y_pred.tolist(), y.tolist()


@pytest.mark.filterwarnings("ignore:compute_fn gives another result")
def test_the_function_sees_the_same_rows_in_the_same_order_everywhere(ranks):
    def job():
        rows = [(3.0, 0), (1.0, 7), (2.0, 5), (1.0, 4)][world().rank :: world().size]
        return computed(EpochMetric(both_as_lists), *((on_device([[p]]), on_device([y])) for p, y in rows))

    assert ranks.run(job) == [([1.0, 1.0, 2.0, 3.0], [4, 7, 5, 0])] * ranks.size


def test_a_function_that_changes_its_arguments_does_no_harm():
    metric, y_pred = EpochMetric(lambda y_pred, y: y_pred.add_(1).sum().item()), torch.zeros(2)
    assert computed(metric, (y_pred, y_pred)) == metric.compute() == 2
    assert not y_pred.any()


@pytest.mark.parametrize("check", [True, False])
def test_the_function_is_tried_on_the_first_batch_of_each_epoch(check):
    metric = EpochMetric(lambda y_pred, y: y[2].item(), check_compute_fn=check)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            metric.reset()
            assert computed(metric, ([], []), ([1], [1]), ([2, 3], [2, 3])) == 3
    assert [warning.category for warning in caught] == [EpochMetricWarning] * (2 if check else 0)


def test_nan_is_flagged_in_predictions_only():
    def errors(y_pred, y):
        return (y - y_pred).nansum().item()

    assert computed(EpochMetric(errors), ([1.0, 1.0], [3.0, math.nan])) == 2
    with pytest.warns(RuntimeWarning, match="NaN: 1 on rank 0"):
        assert math.isnan(computed(EpochMetric(errors), ([1.0, math.nan], [3.0, 1.0])))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (([1, 2], [1]), "a row for each sample, got (2,) and (1,)"),
        (([1.5], [1]), "this batch has y_pred of torch.float64"),
        (([[1, 2]], [1]), "rows of shape (2,)"),
    ],
)
def test_a_bad_batch_changes_nothing(output, message):
    metric = EpochMetric(both_as_lists)
    metric.update(([1], [2]))
    assert message in error_of(metric.update, output)
    assert metric.compute() == ([1], [2])
