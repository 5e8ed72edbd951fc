"""What Accuracy, and the metrics that read labels as it does, accept and refuse."""

import math

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from ignite.metrics import Accuracy as IgniteAccuracy

from instep import metrics
from instep.distributed import world
from instep.metrics import Accuracy, MetricGroup, Precision, Recall, TopKCategoricalAccuracy

from helpers import error_of, mine, on_device

SCORES, TARGETS = [[3, 1, 0], [0, 3, 1], [1, 0, 3], [0, 3, 1]], [0, 2, 2, 1]
DTYPES = [
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


def with_an_empty_rank():
    shares = [slice(0, 2), slice(2, 4)] if world().size > 1 else [slice(0, 4)]
    accuracy, precision = Accuracy(), Precision(average="macro")
    if rows := mine(shares):
        for metric in (accuracy, precision):
            metric.update((on_device(SCORES[rows]), on_device(TARGETS[rows])))
    return accuracy.compute(), precision.compute()


def test_an_empty_rank_need_not_know_the_classes(ranks):
    assert ranks.run(with_an_empty_rank) == [(3 / 4, 5 / 6)] * ranks.size


def with_nan_logits():
    accuracy = Accuracy()
    if world().rank == world().size - 1:
        accuracy.update((on_device([[math.nan] * 2] * 4), on_device([0, 0, 0, 1])))
    return accuracy.compute()


def test_nan_logits_are_no_class(ranks):
    with pytest.warns(RuntimeWarning, match=f"predictions of NaN: 4 on rank {ranks.size - 1}"):
        assert all(map(math.isnan, ranks.run(with_nan_logits)))


def with_a_bad_label_on_the_last_rank():
    accuracy, good = Accuracy(), (on_device(SCORES), on_device(TARGETS))
    accuracy.update(good)
    if world().rank == world().size - 1:
        accuracy.update((on_device(SCORES), on_device([0, 7, 1, 7])))
    errors = [error_of(accuracy.compute)]
    accuracy.update(good)
    errors.append(error_of(accuracy.compute))
    accuracy.reset()
    return errors, computed(accuracy, *good)


def test_a_label_out_of_range_raises_on_all_ranks_until_reset(ranks):
    error = (
        f"ValueError: Accuracy was given targets outside 0 to 2, such as 7: 2 on rank {ranks.size - 1}. "
        "It has no result until it is reset."
    )
    assert ranks.run(with_a_bad_label_on_the_last_rank) == [([error, error], 3 / 4)] * ranks.size


@pytest.mark.parametrize(
    ("y_pred", "y", "message"),
    [
        ((4, 3), (5,), r"got \(4, 3\) and \(5,\)"),
        ((4, 3), (4, 1), r"got \(4, 3\) and \(4, 1\)"),
        ((4,), (4, 3), "must have the shapes"),
        ((4, 3, 2), (4, 3, 1), "must have the shapes"),
        ((4, 0), (4,), "must have the shapes"),
        ((4, 3, 0), (4, 0), "at least one label"),
        ((0, 3), (4,), "must have the shapes"),
        ((), (), "3 classes so far, but this batch has binary labels"),
        ((3,), (), "must have the shapes"),
        ((4, 5), (4,), "3 classes so far, but this batch has 5 classes"),
        ((4,), (4,), "3 classes so far, but this batch has binary labels"),
        ((200, 200), (200,), "3 classes so far, but this batch has 200 classes"),
        ((200, 200), (199,), r"got \(200, 200\) and \(199,\)"),
    ],
)
def test_a_wrong_shape_raises_at_update_and_changes_nothing(y_pred, y, message):
    accuracy = Accuracy()
    accuracy.update((SCORES, TARGETS))
    with pytest.raises(ValueError, match=message):
        accuracy.update((torch.zeros(y_pred), torch.zeros(y, dtype=torch.int64)))
    assert (accuracy.compute(), accuracy.num_samples) == (3 / 4, 4)


@pytest.mark.parametrize(("y_pred", "y"), [((4,), (4,)), ((4, 1), (4, 1)), ((4, 3), (4,)), ((4, 3), (4, 2))])
def test_multilabel_needs_several_labels_on_both_sides(y_pred, y):
    with pytest.raises(ValueError, match="at least 2 labels"):
        Accuracy(is_multilabel=True).update((torch.zeros(y_pred), torch.zeros(y)))


@pytest.mark.parametrize("make", [Accuracy, Precision, lambda: metrics.Fbeta(1)])
@pytest.mark.parametrize(
    ("y_pred", "y", "message"),
    [
        ([[1, 0]], [-1], "targets outside 0 to 1, such as -1"),
        ([[1, 0]], [2**40], "targets outside 0 to 1, such as 1099511627776"),
        ([[1, 0]], [0.5], "targets outside 0 to 1, such as 0.5"),
        ([[1, 0]], [math.nan], "targets outside 0 to 1, such as nan"),
        (torch.zeros(1, 260), torch.tensor([260.0]).bfloat16(), "targets outside 0 to 259, such as 260"),
        ([1], [2], "targets other than 0 and 1 .*, such as 2"),
        ([0.75], [1], "binary predictions other than 0 and 1 .*, such as 0.75"),
        ([9], [1], "binary predictions other than 0 and 1 .*, such as 9"),
    ],
)
def test_a_bad_value_raises_at_compute(make, y_pred, y, message):
    metric = make()
    metric.update((y_pred, y))
    with pytest.raises(ValueError, match=f"{type(metric).__name__} was given {message}: 1 on rank 0"):
        metric.compute()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_real_dtype_is_read_alike(dtype):
    def result(metric, y_pred, y):
        for _ in range(2):
            metric.update((torch.tensor(y_pred).to(dtype), torch.tensor(y).to(dtype)))
        return metric.compute()

    scores, labels, y = [[1, 0], [0, 1], [0, 1], [0, 1]], [0, 1, 1, 1], [0, 0, 1, 1]
    assert result(Accuracy(), scores, y) == result(Accuracy(), labels, y) == 3 / 4
    assert result(Accuracy(is_multilabel=True), scores, [[1, 0], [1, 1], [0, 1], [0, 1]]) == 3 / 4
    assert result(Precision(average=True), scores, y) == 5 / 6
    assert result(TopKCategoricalAccuracy(1), scores, y) == 3 / 4
    assert result(metrics.ConfusionMatrix(2), scores, y).tolist() == [[2, 2], [0, 4]]
    assert result(metrics.CohenKappa(), labels, y) == 1 / 2
    assert result(metrics.MatthewsCorrCoef(), scores, labels) == 1
    assert result(metrics.ROC_AUC(), labels, y) == 3 / 4
    assert result(metrics.HitRate(), scores, scores) == result(metrics.NDCG(1), scores, scores) == [1]


def test_complex_numbers_are_refused():
    with pytest.raises(TypeError, match="real numbers"):
        Accuracy().update((torch.zeros(2, 3, dtype=torch.complex64), torch.tensor([0, 1])))


@pytest.mark.parametrize(
    "output",
    [
        (list(torch.tensor(SCORES)), TARGETS),
        [list(torch.tensor(SCORES)), list(torch.tensor(TARGETS))],
        {"y_pred": np.array(SCORES), "y": np.array(TARGETS)},
        (torch.tensor(SCORES).float().requires_grad_(), torch.tensor(TARGETS)),
        ([torch.tensor(SCORES[:3]).T, torch.tensor(SCORES[3:]).T], list(torch.tensor(TARGETS).split(3))),
    ],
    ids=["ints", "tensors", "arrays", "gradients", "samples of different sizes"],
)
def test_outputs_of_an_engine(output):
    engine = Engine(lambda engine, batch: output)
    Accuracy().attach(engine, "accuracy")
    assert engine.run([0]).metrics == {"accuracy": 3 / 4}


def test_ignored_targets_are_left_out_whatever_was_predicted():
    accuracy = Accuracy(ignore_index=-100)
    assert computed(accuracy, [*SCORES, [math.nan] * 3], [*TARGETS, -100]) == 3 / 4
    assert accuracy.num_samples == 4
    assert computed(Recall(average=None, ignore_index=9), [0, 1, 0.5, 0], [0, 1, 9, 1]).tolist() == [1, 0.5]
    multilabel = Accuracy(is_multilabel=True, ignore_index=-1)
    assert computed(multilabel, [[1, 0], [1, 0], [1, 0]], [[1, -1], [-1, 1], [-1, -1]]) == 1 / 2


def test_ignore_index_does_not_wrap_round_in_a_narrow_dtype():
    with pytest.raises(ValueError, match="such as 156"):
        computed(Accuracy(ignore_index=-100), [[1, 0]], torch.tensor([156], dtype=torch.uint8))


def test_nothing_but_ignored_targets_has_no_result():
    with pytest.raises(NotComputableError):
        computed(Accuracy(ignore_index=0), [[1, 0]], [0])
    with pytest.raises(TypeError, match="ignore_index must be an integer"):
        Accuracy(ignore_index=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("positions", [(), (5,)])
def test_of_equal_scores_the_first_is_best(dtype, positions):
    def result(metric, target):
        return computed(
            metric, torch.ones(2, 70, *positions, dtype=dtype), torch.full((2, *positions), target)
        )

    assert [result(Accuracy(), target) for target in (0, 1, 69)] == [1, 0, 0]
    assert [result(TopKCategoricalAccuracy(3), target) for target in (0, 2, 3, 69)] == [1, 1, 0, 0]


@pytest.mark.parametrize("shape", [(1, 70), (1, 70, 1)])
def test_one_nan_among_the_scores_is_found(shape):
    for place in (0, 33, 69):
        scores = torch.arange(70.0).index_fill(0, torch.tensor(place), math.nan).view(shape)
        for metric in (Accuracy(), TopKCategoricalAccuracy(), Precision(average=True)):
            with pytest.warns(RuntimeWarning, match="NaN: 1 on rank 0"):
                assert math.isnan(computed(metric, scores, torch.full((1, *shape[2:]), 69)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_large_batches_are_read_as_small_ones_are(dtype):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(4, (24, 2000), generator=generator).to(dtype)
    y = torch.randint(3, (24,), generator=generator)
    predicted = [row.index(3) for row in scores.tolist()]
    group = MetricGroup({"accuracy": Accuracy(), "top": TopKCategoricalAccuracy(1)})
    for rows in (slice(None), slice(None), slice(5), slice(5, None)):
        group.update((scores[rows].requires_grad_(), y[rows]))
    expected = np.mean(np.equal(predicted, y.tolist()))
    assert group.compute() == {"accuracy": expected, "top": expected}


def test_a_large_batch_may_be_overwritten_and_may_hold_nan():
    accuracy, scores = Accuracy(), torch.eye(200)
    accuracy.update((scores, torch.arange(200)))
    scores[7, 100] = math.nan
    assert accuracy.compute() == 1
    with pytest.warns(RuntimeWarning, match="NaN: 1 on rank 0"):
        assert math.isnan(computed(accuracy, scores, torch.arange(200)))


def test_top_k_takes_a_column_of_labels_and_needs_k_classes():
    assert computed(TopKCategoricalAccuracy(1), SCORES, torch.tensor(TARGETS)[:, None]) == 3 / 4
    with pytest.raises(ValueError, match="at least 5 classes for k=5"):
        TopKCategoricalAccuracy().update((SCORES, TARGETS))
    with pytest.raises(ValueError, match="at least 2 classes for k=1"):
        TopKCategoricalAccuracy(1).update(([0, 1], [0, 1]))


@pytest.mark.parametrize("ignore_index", [None, 0, [0, 3], {1}, torch.tensor([2])], ids=str)
def test_sequence_transform_agrees_with_ignite(ignore_index):
    generator = torch.Generator().manual_seed(0)
    output = {
        "pair": (torch.randn(3, 7, 4, generator=generator), torch.randint(4, (3, 7), generator=generator))
    }
    ours, theirs = (
        kind.get_sequence_transform(ignore_index, lambda output: output["pair"])(output)
        for kind in (Precision, IgniteAccuracy)
    )
    assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])


def test_sequence_transform_in_a_group():
    group = MetricGroup({kind.__name__: kind(kind.get_sequence_transform(-1)) for kind in (Accuracy, Recall)})
    with pytest.raises(ValueError, match=r"\(N, length, classes\) and \(N, length\), got \(4, 3\)"):
        group.update((SCORES, TARGETS))
    group.update(([SCORES], [[-1] * 4]))
    result = computed(group, [SCORES], [[0, 2, 2, -1]])
    assert (result["Accuracy"], result["Recall"].tolist()) == (2 / 3, [1, 0, 0.5])
