"""Subgroups: which count, how they are named, what their metric may be, and what they may be part of."""

import copy
import math
import pickle
from contextlib import nullcontext
from operator import itemgetter

import ignite.metrics
import ignite.metrics.fairness as theirs
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.functional import cross_entropy, l1_loss

from instep.distributed import MismatchError, local, world
from instep.metrics import (
    Accuracy,
    Bootstrap,
    BySlice,
    Frequency,
    Loss,
    MeanAbsoluteError,
    MetricGroup,
    ObjectDetectionAvgPrecisionRecall,
    Precision,
    Weighted,
    sync_all_reduce,
)
from instep.metrics.fairness import (
    DemographicParityDifference,
    SelectionRate,
    SubgroupAccuracyDifference,
    SubgroupDifference,
    SubgroupMetric,
)

from catalogue import seeded
from custom_metrics import MeanError, mean_error_on
from helpers import exchanges_so_far
from meshes import line_mesh

pytestmark = pytest.mark.filterwarnings("error")

# Each gives the mean absolute error.
WITH_TERMS = {"rows": MeanAbsoluteError, "no rows": lambda **options: Loss(l1_loss, **options)}
BASES = WITH_TERMS | {"ignite's style": MeanError, "ignite's own": ignite.metrics.MeanAbsoluteError}
each_base = pytest.mark.parametrize("base", BASES.values(), ids=BASES)


def errors(values, labels):
    return torch.zeros(len(values)), torch.tensor(values, dtype=torch.float32), labels


def on_device(output):
    return tuple(each.to(world().device) if torch.is_tensor(each) else each for each in output)


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def attached(metric, *outputs):
    engine = Engine(lambda _, batch: batch)
    metric.attach(engine, "it")
    return engine.run(outputs).metrics


def decisions(size=200):
    """Subgroup 0 is right 9 times in 10, and subgroup 1 only 6 times."""
    labels, y = torch.arange(size) % 2, torch.randint(2, (size,), generator=seeded(0))
    is_right = torch.arange(size) // 2 % 10 < 9 - 3 * labels
    return torch.where(is_right, y, 1 - y), y, labels


def as_dict(output, **more):
    return dict(zip(("y_pred", "y", "group_labels"), output, strict=True), **more)


@each_base
def test_only_declared_subgroups_with_samples_have_a_result(base):
    metric = SubgroupMetric(base(), [7, 3, 1])
    assert metric.compute() == {}
    metric.update(errors([math.nan], torch.tensor([5])))
    with pytest.warns(RuntimeWarning, match="subgroups 7, 3, 1, while group_labels had the value 5"):
        assert metric.compute() == {}
    with pytest.warns(RuntimeWarning, match="subgroup 3, while group_labels had the value 5"):
        result = computed(metric, errors([1, 2, math.nan, 4], torch.tensor([1, 7, 5, 7])))
    assert list(result.items()) == [(7, 3), (1, 1)]
    assert metric.num_samples == (3 if base in WITH_TERMS.values() else None)
    assert computed(metric, errors([6], torch.tensor([3]))) == {7: 3, 3: 6, 1: 1}
    metric.reset()
    assert computed(metric, errors([6], torch.tensor([3]))) == {3: 6}


def test_a_subgroup_without_objects_spoils_a_gap_of_detection_and_is_named():
    box = {"bbox": [[0, 0, 9, 9]], "labels": [0], "scores": [1]}
    output = [box, box], [box, {"bbox": [], "labels": []}], [0.5, 1.5]
    with pytest.warns(RuntimeWarning, match="In the subgroup 1.5, .* no objects to find"):
        assert math.isnan(
            computed(SubgroupDifference(ObjectDetectionAvgPrecisionRecall(), [0.5, 1.5]), output)
        )


def test_labels_must_be_able_to_tell_the_subgroups_apart():
    with pytest.raises(TypeError, match="bfloat16, in which some of groups are equal"):
        SubgroupMetric(MeanAbsoluteError(), [256, 257]).update(errors([1], torch.tensor([256]).bfloat16()))


def test_bad_targets_raise_only_in_declared_subgroups():
    output = [1, 1, 1], [1, 0, -1], [0, 1, 2]
    assert computed(SubgroupAccuracyDifference([0, 1]), output) == 1
    with pytest.raises(ValueError, match="targets other than 0 and 1"):
        computed(SubgroupAccuracyDifference([0, 1, 2]), output)


def test_a_gap_says_which_subgroups_it_lacks():
    output = errors([1, 4, 9], [1, 2, 3])
    with pytest.warns(RuntimeWarning, match="subgroup 0, while .* had the value 3, .* may be too small"):
        assert computed(SubgroupDifference(MeanAbsoluteError(), [0, 1, 2]), output) == 3
    with pytest.raises(NotComputableError, match="subgroups 0, 4, while group_labels had the values 2, 3"):
        computed(SubgroupDifference(MeanAbsoluteError(), [0, 1, 4]), output)
    with pytest.raises(NotComputableError, match="at least two"):
        computed(SubgroupDifference(MeanAbsoluteError(), [1]), output)
    with pytest.warns(RuntimeWarning, match="subgroup 0.5, while group_labels had some floats"):
        assert computed(SubgroupMetric(MeanAbsoluteError(), [0.5]), errors([1], [0.25])) == {}


def test_a_subgroup_with_too_few_samples_has_no_result():
    class OfSeveral(MeanAbsoluteError):
        def formula(self, total):
            if total.count < 2:
                raise NotComputableError("One sample is too few")
            return super().formula(total)

    output = errors([1, 1, 2, 4, 9], [0, 0, 1, 1, 2])
    with pytest.warns(RuntimeWarning, match="no result for the subgroup 2"):
        assert computed(SubgroupDifference(OfSeveral(), [0, 1, 2]), output) == 2


@pytest.mark.parametrize("labels", [[0, 1, 2], [2, 0, 1], [1, 2, 0]])
def test_nan_in_any_subgroup_spoils_the_gap(labels):
    with pytest.warns(RuntimeWarning, match="NaN"):
        assert math.isnan(
            computed(SubgroupDifference(MeanAbsoluteError(), range(3)), errors([math.nan, 1, 2], labels))
        )


@each_base
@pytest.mark.parametrize(
    ("groups", "labels"),
    [
        ([0, 1], torch.tensor([False, True, True])),
        ([False, True], torch.tensor([0, 1, 1], dtype=torch.uint8)),
        ([0, 1], torch.tensor([[0.0], [1.0], [1.0]])),
        ([0.1, -2.5], torch.tensor([0.1, -2.5, -2.5])),
        (torch.tensor([4, 2]), [4, 2, 2]),
        (np.array([4, 2]), np.array([4, 2, 2])),
        (["b", "a"], ("b", "a", "a")),
        (np.array(["b", "a"]), np.array(["b", "a", "a"])),
    ],
    ids=str,
)
def test_kinds_of_labels(base, groups, labels):
    result = computed(SubgroupMetric(base(), groups), errors([1, 2, 4], labels))
    assert (list(result), list(result.values())) == (list(groups), [1, 3])


def test_each_token_may_have_a_label_as_in_ignite():
    scores = torch.randn(5, 7, 3, generator=seeded(0))
    output = scores, *torch.randint(3, (2, 5, 7), generator=seeded(1))
    expected = computed(theirs.SubgroupAccuracyDifference([0, 2]), output)
    assert computed(SubgroupAccuracyDifference([0, 2]), output) == expected


@pytest.mark.parametrize(
    ("base", "groups", "error", "message"),
    [
        (Accuracy, [0], TypeError, "base_metric must be a metric"),
        (Accuracy(), 2, TypeError, "groups must be a list"),
        (Accuracy(), "ab", TypeError, "groups must be a list"),
        (Accuracy(), [], ValueError, "either numbers or strings"),
        (Accuracy(), [0, "a"], ValueError, "either numbers or strings"),
        (Accuracy(), [None], TypeError, "A subgroup must be"),
        (Accuracy(), [math.nan], TypeError, "A subgroup must be"),
        (Accuracy(), range(10**12), ValueError, "at most 10,000"),
    ],
)
def test_bad_arguments(base, groups, error, message):
    with pytest.raises(error, match=message):
        SubgroupMetric(base, groups)


@each_base
@pytest.mark.parametrize(
    ("output", "error", "message"),
    [
        (errors([1], [0])[:2], ValueError, r"Expected \(y_pred, y, group_labels\)"),
        ({"y_pred": [1], "y": [1]}, ValueError, "group_labels"),
        (errors([1, 2], [0]), ValueError, "rows"),
        (errors([1, 2], torch.zeros(2, 3)), ValueError, r"group_labels must have the shape \(N,\)"),
        (errors([1], ["0"]), TypeError, "groups has numbers, but group_labels has strings"),
    ],
)
def test_a_bad_batch_changes_nothing(base, output, error, message):
    (metric := SubgroupMetric(base(), [0])).update(errors([2], [0]))
    with pytest.raises(error, match=message):
        metric.update(output)
    assert metric.compute() == {0: 2}


@each_base
def test_the_base_is_left_alone_and_its_transform_is_not_applied(base):
    (own := base(output_transform=itemgetter("elsewhere"))).update(errors([5], [])[:2])
    assert computed(SubgroupMetric(own, [0]), errors([1], [0])) == {0: 1}
    assert own.compute() == 5


def test_the_members_of_a_group_get_the_pair_and_transform_it():
    tokens = Accuracy(Accuracy.get_sequence_transform(ignore_index=0))
    losses = Loss(cross_entropy, lambda pair: (pair[0].flatten(0, 1), pair[1].flatten()))
    scores, y = torch.randn(6, 4, 3, generator=seeded(0)), torch.randint(3, (6, 4), generator=seeded(1))
    metric = SubgroupMetric(group := MetricGroup({"accuracy": tokens, "loss": losses}), [0, 1])
    result = computed(metric, (scores, y, torch.arange(6) % 3))
    assert result == {key: computed(copy.copy(group), (scores[key::3], y[key::3])) for key in (0, 1)}


def test_a_gap_by_class_is_the_widest_and_needs_numbers():
    output = torch.eye(3)[[0, 1, 2, 0, 1, 2, 2]], [0, 1, 2, 0, 1, 2, 0], [0, 0, 0, 1, 1, 1, 1]
    assert computed(SubgroupDifference(Precision(), [0, 1]), output) == 0.5
    with pytest.raises(TypeError, match="needs a number or a tensor for each subgroup, got a dict"):
        computed(SubgroupDifference(MetricGroup({"precision": Precision()}), [0, 1]), output)


def test_a_selection_rate_does_not_read_the_targets():
    assert computed(SelectionRate(), (torch.eye(3)[[0, 2]], [-1, 9])).tolist() == [0.5, 0, 0.5]
    with pytest.raises(ValueError, match="binary predictions other than 0 and 1"):
        computed(SelectionRate(), ([0.7], [1]))


@pytest.mark.parametrize("shape", [(5, 3), (2000, 3), (4, 3, 8, 8)], ids=str)
def test_a_selection_rate_reports_scores_of_nan(shape):
    scores = torch.ones(shape)
    scores[0] = math.nan
    with pytest.warns(RuntimeWarning, match="predictions of NaN"):
        assert computed(SelectionRate(), (scores, torch.zeros_like(scores[:, 0]))).isnan().all()


class TimesRows(MeanAbsoluteError):
    """It has terms, and an attribute that counts too."""

    def reset(self):
        super().reset()
        self.rows = 0

    def update(self, output):
        super().update(output)
        self.rows += len(output[1])

    @sync_all_reduce("rows")
    def compute(self):
        return super().compute() * self.rows


def test_no_subgroup_gets_the_attributes_of_another(ranks):
    def job():
        own = [world().rank] * 2
        return computed(SubgroupMetric(TimesRows(), range(world().size)), on_device(errors([1, 2], own)))

    assert ranks.run(job) == [dict.fromkeys(range(ranks.size), 3)] * ranks.size


@pytest.mark.parametrize("base", [*WITH_TERMS.values(), MeanError])
def test_a_subgroup_that_one_rank_saw(base, ranks):
    size = ranks.size

    def job():
        rank = world().rank
        metric = SubgroupMetric(base(), sorted(range(-1, size), reverse=rank % 2))
        if rank != 1:
            metric.update(on_device(errors([rank + 7, 1, 100], torch.tensor([rank, -1, -2]))))
        before = exchanges_so_far()
        result, exchanges = metric.compute(), exchanges_so_far() - before
        (resumed := SubgroupMetric(base(), range(-1, size))).load_state_dict(metric.state_dict())
        return result, resumed.compute(), exchanges == 1 or base is MeanError

    expected = {-1: 1} | {rank: rank + 7 for rank in range(size) if rank != 1}
    with pytest.warns(RuntimeWarning, match="subgroup 1, while") if size > 1 else nullcontext():
        assert ranks.run(job) == [(expected, expected, True)] * size


@pytest.mark.ranks(min_size=2)
def test_ranks_must_agree_on_the_subgroups_unless_each_is_alone(ranks):
    def job():
        labels = torch.tensor([-1, world().rank])
        output = errors([1, world().rank + 2], labels)
        with pytest.raises(MismatchError, match="groups="):
            computed(SubgroupDifference(MeanAbsoluteError(), labels), output)
        bases = MeanAbsoluteError(), MeanError()
        return [computed(SubgroupDifference(base, labels, group=local()), output) for base in bases]

    assert ranks.run(job) == [[rank + 1] * 2 for rank in range(ranks.size)]


@pytest.mark.ranks(backends=["gloo"], min_size=2)
def test_ignites_own_metrics_merge_where_they_can(ranks):
    def job():
        output = torch.eye(2)[[0, 1]], torch.tensor([0, 0]), torch.tensor([0, min(world().rank, 1)])
        for base in ignite.metrics.Precision(), ignite.metrics.EpochMetric(max, check_compute_fn=False):
            with pytest.raises(ValueError, match="cannot merge the subgroup 1, of which some ranks have no"):
                computed(SubgroupMetric(base, [0, 1]), output)
        return computed(SubgroupMetric(ignite.metrics.Accuracy(), [0, 1]), output)

    assert ranks.run(job) == [{0: ranks.size / (ranks.size + 1), 1: 0}] * ranks.size


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_dtensors_count_once(ranks):
    def job():
        output = errors([1, 2, 4, 8, 16], torch.tensor([0.0, 1, 1, 0, 2]))
        return [
            computed(
                SubgroupMetric(base(), [0, 1]),
                (distribute_tensor(output[0], line_mesh(), [how]), *output[1:]),
            )
            for base in (MeanAbsoluteError, TimesRows)
            for how in (Shard(0), Replicate())
        ]

    assert ranks.run(job) == [[{0: 4.5, 1: 3}] * 2 + [{0: 9, 1: 6}] * 2] * 2


@pytest.mark.ranks(backends=["threads"], min_size=2)
def test_it_warns_where_ignite_does_not_know_the_ranks(ranks):
    def job():
        computed(SubgroupMetric(mean_error_on("ignite")(), [0]), errors([world().rank], [0]))

    with pytest.warns(RuntimeWarning, match="gives each rank a result of its own"):
        ranks.run(job)


@each_base
@pytest.mark.parametrize("form", [tuple, list, as_dict])
def test_attached_it_writes_what_ignites_does(base, form):
    outputs = [form(errors([1, 2, 4], torch.tensor(labels))) for labels in ([0, 1, 1], [1, 1, 0])]
    expected = attached(theirs.SubgroupMetric(ignite.metrics.MeanAbsoluteError(), [0, 1]), *outputs)
    assert attached(SubgroupMetric(base(), [0, 1]), *outputs) == expected


def test_in_groups_and_arithmetic():
    gap, by_subgroup = SubgroupAccuracyDifference([0, 1]), SubgroupMetric(Accuracy(), [0, 1])
    parity = DemographicParityDifference([0, 1], output_transform=itemgetter("y", "y", "group_labels"))
    members = {"all": Accuracy(), "gap": 100 * gap, "ratio": by_subgroup[1] / by_subgroup[0], "y": parity}
    y = decisions()[1].double()
    expected = {"all": 0.75, "gap": 30, "ratio": 2 / 3, "y": abs(y[::2].mean() - y[1::2].mean()).item()}
    assert attached(MetricGroup(members), as_dict(decisions()))["it"] == pytest.approx(expected, rel=1e-12)


def test_an_interval_for_a_gap():
    output = decisions()
    gap = attached(Bootstrap(SubgroupAccuracyDifference([0, 1])), as_dict(output))
    # The normal approximation for a difference of two shares.
    margin = 1.96 * math.sqrt((0.9 * 0.1 + 0.6 * 0.4) / 100)
    assert [gap["it/low"], gap["it"], gap["it/high"]] == pytest.approx(
        [0.3 - margin, 0.3, 0.3 + margin], abs=0.015
    )

    by_subgroup = SubgroupMetric(Accuracy(), [0, 1])
    signed = computed(Bootstrap(by_subgroup[0] - by_subgroup[1]), output)
    assert (signed.low, signed.high) == (gap["it/low"], gap["it/high"])


def test_bootstrap_warns_where_every_resample_has_a_wider_gap():
    output = *decisions()[:2], torch.arange(200) // 20
    with pytest.warns(RuntimeWarning, match="the interval is shifted"):
        interval = computed(Bootstrap(100 * SubgroupAccuracyDifference(range(10)), 50), output)
    assert interval.value == 0 < interval.low


def test_undeclared_samples_are_not_drawn():
    metrics = [Bootstrap(SubgroupAccuracyDifference([0, 1]), 20) for _ in range(2)]
    metrics[0].update((*decisions()[:2], torch.full((200,), 2)))
    assert computed(metrics[0], decisions()) == computed(metrics[1], decisions())


def test_an_interval_for_each_subgroup():
    result = attached(SubgroupMetric(Bootstrap(Accuracy(), 50), [0, 1]), decisions())
    assert result["it"] == computed(BySlice(Bootstrap(Accuracy(), 50), 2), decisions())


def test_wrappers_apply_its_transform():
    output = {
        "out": errors([1, 3, 8, 1, 2], [0, 0, 1, 0, 1]),
        "weight": [3, 1, 1, 1, 1],
        "site": list("aaabb"),
    }
    gap = SubgroupDifference(MeanAbsoluteError(), [0, 1], itemgetter("out"))
    assert computed(BySlice(Weighted(gap, "weight"), "site"), output) == {"a": 6.5, "b": 1}


@pytest.mark.parametrize("base", [MeanError, ignite.metrics.Accuracy, Frequency, TimesRows])
@pytest.mark.parametrize("wrap", [Bootstrap, lambda metric: BySlice(metric, 3)])
def test_wrappers_refuse_copies(base, wrap):
    with pytest.raises(TypeError, match="cannot take"):
        wrap(SubgroupDifference(base(), [0, 1]))


@pytest.mark.parametrize("base", [MeanAbsoluteError, MeanError])
def test_merging_and_copying(base):
    first, second = (SubgroupMetric(base(), [0, 1]) for _ in range(2))
    first.update(errors([1], [0]))
    second.update(errors([3, 5], [0, 1]))
    for twin in (
        copy.copy,
        copy.deepcopy,
        *[lambda each: pickle.loads(pickle.dumps(each))] * (base is not MeanError),
    ):
        assert computed(twin(first).merge(second), errors([7], [1])) == {0: 2, 1: 6}
    assert first.compute() == {0: 1}
    with pytest.raises(ValueError, match="groups="):
        first.merge(SubgroupMetric(base(), [0, 2]))


def test_a_subclass_may_change_the_input_and_the_formula():
    class Worst(SubgroupMetric):
        def update(self, output):
            y_pred, y, labels = output
            super().update((y_pred, 2 * y, labels))

        def compute(self):
            return max(self._compute_groups().values())

    assert attached(Worst(MeanAbsoluteError(), [0, 1]), as_dict(errors([1, 3], [0, 1]))) == {"it": 6}


@each_base
def test_it_goes_on_from_the_state_of_ignites_around_the_same_base(base):
    (saved := theirs.SubgroupMetric(base(), [0, 1])).update(errors([1, 5], torch.tensor([0, 1])))
    ours, again = (SubgroupMetric(base(), [0, 1]) for _ in range(2))
    ours.load_state_dict(saved.state_dict())
    assert computed(ours, errors([3], [0])) == {0: 2, 1: 5}
    again.load_state_dict(ours.state_dict())
    assert again.compute() == {0: 2, 1: 5}
    again.reset()
    assert computed(again, errors([3], [0])) == {0: 3}


def test_so_does_a_group_that_held_ignites():
    saved, ours = (
        MetricGroup({"it": kind(MeanAbsoluteError() + MeanAbsoluteError(), [0, 1])})
        for kind in (theirs.SubgroupDifference, SubgroupDifference)
    )
    saved.update(errors([1, 5], torch.tensor([0, 1])))
    ours.load_state_dict(saved.state_dict())
    assert ours.compute() == {"it": 8}


def test_ignites_own_totals_are_left_out_with_a_warning():
    (saved := theirs.SubgroupAccuracyDifference([0, 1])).update(decisions())
    with pytest.warns(UserWarning, match="does not load the state that ignite's saved"):
        SubgroupAccuracyDifference([0, 1]).load_state_dict(saved.state_dict())
