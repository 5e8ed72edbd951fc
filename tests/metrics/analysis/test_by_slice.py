import math
import warnings
from operator import itemgetter

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from torch.nn.functional import cross_entropy

import instep.metrics as m
from instep.distributed import eval_loader, world
from instep.metrics import BySlice
from instep.metrics.statistics import Sum

from catalogue import seeded
from helpers import error_of, exchanges_so_far, mine, on_device


class PositiveErrors(m.Metric):
    """Its terms have no row for each sample."""

    factor = 1

    def terms(self, batch):
        return {"errors": Sum(batch.error[batch.error > 0] * self.factor)}

    def formula(self, total):
        return total.errors / total.count


class WeighsItself(m.Metric):
    def update(self, output):
        y_pred, y, self.weights = output
        super().update((y_pred, y))

    def terms(self, batch):
        return {"errors": Sum(batch.error * self.weights), "weights": Sum(self.weights)}

    def formula(self, total):
        return total.errors / total.weights


BOTH_WAYS = pytest.mark.parametrize("make", [m.MeanAbsoluteError, PositiveErrors])


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


@BOTH_WAYS
def test_ranks_meet_their_keys_in_any_order_and_in_one_exchange(make, ranks):
    def job():
        metric, rank = BySlice(make(), "site"), world().rank
        if rank != 1:
            keys = ["all", f"only {rank}", "all"][:: 1 if rank else -1]
            metric.update(
                {"y_pred": on_device([0.0] * 3), "y": on_device([1.0, rank + 7, 2.0]), "site": keys}
            )
        before = exchanges_so_far()
        result = metric.compute()
        return result, result.num_samples, metric.num_samples, exchanges_so_far() - before

    busy = [rank for rank in range(ranks.size) if rank != 1]
    results = {"all": 1.5} | {f"only {rank}": rank + 7 for rank in busy}
    counts = dict.fromkeys(results, 1) | {"all": 2 * len(busy)}
    assert ranks.run(job) == [(results, counts, 3 * len(busy), 1)] * ranks.size


@BOTH_WAYS
@pytest.mark.parametrize(
    ("column", "keys"),
    [
        (["b", "", "b"], ["", "b"]),
        (("b", "a\udc80", "b"), ["a\udc80", "b"]),
        (np.array(["b", "a", "b"]), ["a", "b"]),
        (np.array(["b", "a", "b"], object), ["a", "b"]),
        ([10, 9, 10], [9, 10]),
        (torch.tensor([[2**63 - 1], [-(2**63)], [2**63 - 1]]), [-(2**63), 2**63 - 1]),
        (np.array([3, 2, 3], np.uint8), [2, 3]),
        (list(torch.tensor([3, 2, 3])), [2, 3]),
        (torch.tensor([True, False, True]), [False, True]),
    ],
)
def test_keys_keep_their_type_and_are_sorted(make, column, keys):
    result = computed(BySlice(make(), 2), ([0.0] * 3, [1.0, 5.0, 2.0], column))
    assert list(result.items()) == [(keys[0], 5), (keys[1], 1.5)]
    assert [type(key) for key in result] == [type(key) for key in keys]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([0.5, 1.0], "strings, ints or bools, got torch.float64"),
        (["a", 1], "all strings or all ints"),
        ([1, "a"], "only one of these"),
        ([None, "a"], "only one of these"),
        (np.array([2**63, 1], np.uint64), "no int64 holds"),
        ("ab", "must be a tensor"),
        ([[1, 2], [3, 4]], "one value for each sample"),
        (["a"], "2 rows for 1 samples"),
        (["a", "b", "c"], "2 rows for 3 samples"),
        ([], "2 rows for 0 samples"),
        ([1, 2], "keys that are strings so far"),
    ],
)
def test_a_bad_column_raises_and_changes_nothing(make, column, message):
    metric = BySlice(make(), 2)
    metric.update(([0.0], [1.0], ["a"]))
    with pytest.raises((TypeError, ValueError), match=message):
        metric.update(([0.0, 0.0], [9.0, 9.0], column))
    assert computed(metric, ([], [], []), ([0.0], [2.0], ["a"])) == {"a": 1.5}


@pytest.mark.ranks(min_size=2)
@BOTH_WAYS
def test_ranks_must_agree_on_the_kind_of_keys(make, ranks):
    def job():
        return error_of(computed, BySlice(make(), 2), ([0.0], [1.0], mine([["1"]], [1])))

    assert all("keys that are strings" in error and "keys that are ints" in error for error in ranks.run(job))


def test_a_slice_without_a_result_is_nan_and_named_once():
    def needs_both(scores, y):
        if len(y.unique()) < 2:
            raise ValueError("one class")
        return 1.0

    output = [0.9, 0.1, 0.5, 0.5], [1, 0, 1, 1], ["both", "both", "x", "y"]
    for metric, reason in [
        (m.ROC_AUC(), "ROC_AUC has no negative targets"),
        (m.EpochMetric(needs_both), r"there is no result, so it is NaN: ValueError\('one class'\)"),
    ]:
        with pytest.warns(RuntimeWarning, match=f"In the slices 'x', 'y', {reason}") as caught:
            result = computed(BySlice(metric, 2), output)
        assert (len(caught), result["both"], math.isnan(result["x"]), result.num_samples["x"]) == (
            1,
            1,
            True,
            1,
        )


def test_what_stands_for_no_result_has_the_form_of_one():
    group = m.MetricGroup({"accuracy": m.Accuracy(), "recall": m.Recall(average=None)})
    with pytest.warns(RuntimeWarning, match="In the slice 'b', there is no result"):
        result = computed(BySlice(m.Weighted(group, 2), 3), ([1, 1], [1, 1], [1, 0], ["a", "b"]))
    assert math.isnan(result["b"]["accuracy"])
    assert result["b"]["recall"].isnan().tolist() == [True, True]
    assert result.num_samples == {"a": 1, "b": 0}


def test_one_member_without_a_result_does_not_take_the_others_along():
    group = m.MetricGroup({"all": m.Accuracy(), "ones": m.Accuracy(ignore_index=0)})
    with pytest.warns(RuntimeWarning, match="In the slice 'b', there is no result"):
        result = computed(BySlice(group, 2), ([1, 0], [1, 0], ["a", "b"]))
    assert result["b"]["all"] == 1
    assert math.isnan(result["b"]["ones"])


@BOTH_WAYS
def test_a_nan_spoils_only_its_slice(make):
    with pytest.warns(RuntimeWarning, match="samples with NaN: 1 on rank 0") as caught:
        result = computed(BySlice(make(), 2), ([0.0, math.nan, 0.0], [1.0, 1.0, 3.0], [1, 2, 2]))
    assert (len(caught), result[1], math.isnan(result[2])) == (1, 1, True)


def test_bad_values_raise_as_they_do_without_slices():
    with pytest.raises(ValueError, match=r"Accuracy was given targets other than 0 and 1 .*, such as 7"):
        computed(BySlice(m.Accuracy(), 2), ([1, 1], [1, 7], [1, 2]))


@BOTH_WAYS
def test_no_samples_is_no_result(make):
    with pytest.raises(NotComputableError):
        BySlice(make(), 2).compute()


@BOTH_WAYS
def test_ids_by_mistake_are_refused(make):
    ids = torch.arange(10_001)
    with pytest.raises(ValueError, match="at most 10,000 slices, and has met 10,001"):
        computed(BySlice(make(), 2), (ids.double(), ids.double(), ids))


def test_ids_are_refused_long_before_the_end():
    metric = BySlice(m.Accuracy(), 2)
    with pytest.raises(ValueError, match="at most 10,000 slices"):
        for ids in torch.arange(100_000).split(50):
            metric.update((ids % 2, ids % 2, ids))


@pytest.mark.ranks(min_size=2)
def test_the_limit_counts_the_slices_of_all_ranks(ranks):
    def job():
        ids = torch.arange(6000) + 6000 * world().rank
        return error_of(computed, BySlice(m.Accuracy(), 2), (ids % 2, ids % 2, ids))

    assert all(error.startswith("ValueError: BySlice takes at most") for error in ranks.run(job))


@pytest.mark.filterwarnings("ignore:.*do not add up")
def test_a_loss_that_gives_a_mean_is_called_for_each_slice():
    logits, y = torch.randn(6, 3, generator=seeded(1)), torch.tensor([0, 1, 2, 2, 1, 0])
    output = {
        "y_pred": logits,
        "y": y,
        "criterion_kwargs": {"weight": torch.tensor([1.0, 2, 3])},
        "at": [0, 1] * 3,
    }
    expected = [cross_entropy(logits[i::2], y[i::2], torch.tensor([1.0, 2, 3])).item() for i in (0, 1)]
    assert list(computed(BySlice(m.Loss(cross_entropy), "at"), output).values()) == expected


def test_an_update_of_its_own_gets_each_slices_rows():
    output = torch.zeros(3), torch.tensor([1.0, 9.0, 5.0]), torch.tensor([3.0, 2.0, 1.0]), ["a", "b", "a"]
    assert computed(BySlice(WeighsItself(), 3), output) == {"a": 2, "b": 9}


def test_a_transform_that_drops_rows_runs_for_each_slice():
    def large_only(output):
        return output[0][output[1] > 1], output[1][output[1] > 1]

    output = torch.zeros(4), torch.tensor([1.0, 2.0, 4.0, 8.0]), ["a", "a", "b", "b"]
    for make in (PositiveErrors, m.MeanAbsoluteError):
        assert computed(BySlice(make(large_only), 2), output) == {"a": 2, "b": 6}


@pytest.mark.parametrize(
    "make", [lambda pick: m.Average(pick), lambda pick: m.VariableAccumulation(torch.add, pick)]
)
def test_one_number_for_a_whole_batch_cannot_be_sliced(make):
    with pytest.raises(ValueError, match="rows for 2 samples"):
        BySlice(make(itemgetter("loss")), "site").update({"loss": torch.tensor(0.5), "site": ["a", "b"]})


def test_a_new_setting_holds_for_the_batches_that_follow():
    own, ours = PositiveErrors(), m.CosineSimilarity()
    group, output = BySlice(m.MetricGroup({"own": own, "ours": ours}), 2), ([[1.0]], [[2.0]], ["a"])
    group.update(output)
    own.factor, ours.eps = 3, 4
    assert computed(group, output) == {"a": {"own": 2, "ours": (1 + 2 / 16) / 2}}


def test_the_data_sets_order_holds_in_each_slice(ranks):
    def job():
        metric = BySlice(m.EpochMetric(lambda y_pred, y: y.tolist(), order="dataset"), 2)
        for batch in eval_loader([(0, 20 - i, i % 3) for i in range(11)], batch_size=2):
            metric.update(batch)
        return metric.compute()

    assert ranks.run(job) == [{0: [20, 17, 14, 11], 1: [19, 16, 13, 10], 2: [18, 15, 12]}] * ranks.size


@BOTH_WAYS
def test_samples_of_different_shapes_in_a_list_of_dicts(make):
    def pair(output):
        return [each["image"] * 0 for each in output], [each["image"] for each in output]

    output = [{"image": torch.ones(size), "site": site} for size, site in [(2, "a"), (3, "b"), (4, "a")]]
    assert computed(BySlice(make(pair), "site"), output) == {"a": 3, "b": 3}


def test_attached_it_writes_each_slice_and_forgets_those_of_the_last_run():
    engine = Engine(lambda engine, batch: batch)
    BySlice(m.mIoU(m.ConfusionMatrix(2)), 2).attach(engine, "a")
    engine.run([([[1, 0], [1, 0]], [0, 1], ["a", "b"])])
    assert engine.state.metrics == {"a": {"a": 0.5, "b": 0}, "a/a": 0.5, "a/b": 0}
    assert type(engine.state.metrics["a/a"]) is float
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert engine.run([([[0, 1]], [1], ["b"])]).metrics == {"a": {"b": 0.5}, "a/b": 0.5}


@pytest.mark.parametrize("samples", [2, 3], ids=["as many as heads", "more"])
@pytest.mark.parametrize("container", [list, tuple])
def test_a_models_several_outputs_are_each_cut(samples, container):
    def both_heads(heads, y):
        return sum((head - y).mean() for head in heads)

    values = torch.arange(1.0, samples + 1)
    output = container([values, 10 * values]), torch.zeros(samples), list(range(samples))
    result = computed(BySlice(m.Loss(both_heads, skip_unrolling=True), 2), output)
    assert list(result.values()) == [11, 22, 33][:samples]


@pytest.mark.ranks(min_size=2)
def test_the_others_hear_of_a_slice_whose_terms_fail(ranks):
    class Fails(PositiveErrors):
        def terms(self, batch):
            if batch.y.sum() > 0:
                raise ArithmeticError("too large")
            return super().terms(batch)

    errors = ranks.run(lambda: error_of(computed, BySlice(Fails(), 2), ([0], mine([[1]], [0]), ["a"])))
    assert all("too large" in error for error in errors)


def test_what_an_update_of_its_own_has_set_serves_slices_of_other_ranks(ranks):
    class Scaled(PositiveErrors):
        def update(self, output):
            self.width = output[0].shape[1]
            super().update((output[0][:, 0], output[1]))

        def formula(self, total):
            return super().formula(total) * self.width

    results = ranks.run(lambda: computed(BySlice(Scaled(), 2), (torch.zeros(1, 4), [1], [world().rank])))
    assert results == [dict.fromkeys(range(ranks.size), 4)] * ranks.size


def test_a_subclass_that_reads_the_public_totals_gets_the_slices():
    class Trace(m.ConfusionMatrix):
        def compute(self):
            super().compute()
            return int(self.confusion_matrix.trace())

    assert computed(BySlice(Trace(2), 2), ([[1, 0]] * 3, [0, 0, 0], ["a", "b", "a"])) == {"a": 2, "b": 1}


def test_an_image_that_is_ignored_has_no_score():
    output = torch.tensor([[[1.0], [0.0]]] * 2), torch.tensor([[0], [255]]), ["a", "b"]
    assert m.DiceCoefficient(m.ConfusionMatrix(2)).per_sample(output).isnan().all(1).tolist() == [False, True]
    with pytest.warns(RuntimeWarning, match="In the slice 'b', .* no target within its classes"):
        assert computed(BySlice(m.mIoU(m.ConfusionMatrix(2)), 2), output)["b"].isnan()


def test_a_loss_whose_means_do_not_add_up_warns_and_its_cure_is_right():
    logits, y = torch.randn(8, 3, generator=seeded(2), dtype=torch.float64), torch.arange(8) % 3
    weights, output = torch.tensor([1.0, 1, 50]).double(), (logits, y, [0, 1, 2, 3] * 2)
    logits[:, 2] -= 3
    with pytest.warns(UserWarning, match="do not add up to the batch's"):
        BySlice(m.Loss(torch.nn.CrossEntropyLoss(weights)), 2).update(output)
    cured = m.Loss(
        torch.nn.CrossEntropyLoss(weights, reduction="none"), batch_size=lambda y: weights[y].sum()
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        BySlice(m.Loss(cross_entropy), 2).update(output)
        result = computed(BySlice(cured, 2), output)
    assert result[1] == pytest.approx(cross_entropy(logits[1::4], y[1::4], weights).item(), rel=1e-14)


def test_two_results_under_one_name_get_a_warning():
    engine = Engine(lambda engine, batch: batch)
    BySlice(m.Bootstrap(m.Accuracy(), 2), 2).attach(engine, "m")
    with pytest.warns(UserWarning, match="'m/a/low' stands for two results"):
        engine.run([([1] * 40, [1] * 40, ["a", "a/low"] * 20)])
