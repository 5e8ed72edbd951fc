import math

import ignite.metrics
import pytest
import torch

from instep.metrics import AveragePrecision, MeanAveragePrecision
from instep.testing import check_metric

from catalogue import assert_close, seeded

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning:ignite")

SHAPES = {
    "binary": ((40,), (40,), 2),
    "binary column": ((40, 1), (40,), 2),
    "binary pixels": ((10, 2, 3), (10, 2, 3), 2),
    "multiclass": ((40, 3), (40,), 3),
    "multiclass pixels": ((10, 3, 4), (10, 4), 3),
    "multilabel": ((40, 3), (40, 3), 2),
    "multilabel pixels": ((10, 3, 2, 2), (10, 3, 2, 2), 2),
}
TENTHS = [i / 10 for i in range(11)]


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def tied(form):
    of_scores, of_targets, classes = SHAPES[form]
    scores = torch.randint(12, of_scores, generator=seeded(0)) / 12
    return scores, torch.randint(classes, of_targets, generator=seeded(1))


@pytest.mark.parametrize("thresholds", [None, TENTHS, [0.9, 0.2, 0.2], torch.linspace(0, 1, 7).double()])
@pytest.mark.parametrize("class_mean", ["macro", "weighted", "micro", None])
@pytest.mark.parametrize("form", SHAPES)
def test_has_ignites_results(form, class_mean, thresholds):
    arguments = thresholds, class_mean, "multilabel" in form
    expected = computed(ignite.metrics.MeanAveragePrecision(*arguments), tied(form))
    assert_close(computed(MeanAveragePrecision(*arguments), tied(form)), expected, 1e-14, typed=True)


def test_has_the_bits_of_average_precision():
    output = tied("multiclass")
    assert computed(MeanAveragePrecision(), output).item() == computed(AveragePrecision(), output)


def test_ties_give_one_result_in_any_order():
    check_metric(lambda: MeanAveragePrecision(TENTHS, "micro", True), tied("multilabel pixels"))


def test_a_list_of_thresholds_is_rounded_as_in_ignite():
    output = -torch.arange(11.0), torch.tensor([1, 0] + [1] * 9)
    assert computed(MeanAveragePrecision(torch.tensor([0.1], dtype=torch.float64)), output) == 0.1
    assert computed(MeanAveragePrecision([0.1]), output) == pytest.approx(0.1 * 2 / 3)


def test_a_class_without_positives_warns_where_it_lowers_the_mean():
    output = torch.eye(3)[:2], torch.tensor([0, 1])
    assert computed(MeanAveragePrecision(class_mean=None), output).tolist() == [1, 1, 0]
    assert computed(MeanAveragePrecision(class_mean="weighted"), output) == 1
    with pytest.warns(RuntimeWarning, match="1 of its classes, such as 2"):
        assert computed(MeanAveragePrecision(), output) == 2 / 3


@pytest.mark.parametrize("thresholds", [None, TENTHS])
def test_no_positives_at_all(thresholds):
    output = torch.eye(2), torch.zeros(2, 2)
    with pytest.warns(RuntimeWarning, match="no positive targets"):
        assert computed(MeanAveragePrecision(thresholds), output) == 0
    with pytest.warns(RuntimeWarning, match="no positive targets"):
        assert computed(MeanAveragePrecision(thresholds, "weighted", True), output).isnan()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (([0.5, 0.1], [1, -1]), "targets other than 0 and 1, such as -1"),
        (([0.5, 0.1], [1, 0.5]), "targets other than 0 and 1, such as 0.5"),
        (([[0.5, 0.1]], [2]), "targets outside 0 to 1, such as 2"),
    ],
)
def test_bad_targets_raise_at_compute(output, message):
    (metric := MeanAveragePrecision()).update(output)
    with pytest.raises(ValueError, match=message):
        metric.compute()


def test_nan_spoils_the_result():
    with pytest.warns(RuntimeWarning, match="predictions of NaN"):
        assert math.isnan(computed(MeanAveragePrecision(), ([0.5, math.nan], [1, 0])))


def test_a_bad_batch_raises_and_changes_nothing():
    (metric := MeanAveragePrecision()).update(([0.5, 0.1], [1, 0]))
    with pytest.raises(TypeError, match="not predicted labels"):
        metric.update(([1, 0], [1, 0]))
    with pytest.raises(ValueError, match="must have the shapes"):
        metric.update(([0.5, 0.1], [1]))
    with pytest.raises(ValueError, match="binary labels so far, but this batch has 2 classes"):
        metric.update(([[0.5, 0.1]], [1]))
    assert (metric.compute(), metric.num_samples) == (1, 2)


def test_its_attributes_can_be_set():
    output, metric = tied("multiclass"), MeanAveragePrecision()
    metric.update(output)
    metric.class_mean, metric.rec_thresholds = "micro", torch.tensor(TENTHS)
    assert metric.compute() == computed(MeanAveragePrecision(TENTHS, "micro"), output)
    with pytest.raises(ValueError, match="class_mean must be one of"):
        metric.class_mean = "samples"
