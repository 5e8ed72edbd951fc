"""What all four do with empty masks, bad input and lists of images."""

import copy
import math
import pickle

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import world
from instep.metrics import Bootstrap, BySlice, MetricGroup
from instep.metrics.segmentation import HausdorffDistance, MeanDice, MeanIoU, SurfaceDistance

from catalogue.segmentation import label_maps, one_hot, planes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

overlaps = pytest.mark.parametrize("make", [MeanDice, MeanIoU])
distances = pytest.mark.parametrize("make", [HausdorffDistance, SurfaceDistance])
all_four = pytest.mark.parametrize("make", [MeanDice, MeanIoU, HausdorffDistance, SurfaceDistance])
MASK, EMPTY = torch.ones(1, 2, 2), torch.zeros(1, 2, 2)
RIGHT, MISSED, INVENTED, NEITHER = (MASK, MASK), (EMPTY, MASK), (MASK, EMPTY), (EMPTY, EMPTY)


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def batch_of(*images):
    return tuple(map(torch.stack, zip(*images, strict=True)))


@overlaps
def test_overlaps_of_empty_masks(make):
    output = batch_of(RIGHT, MISSED, INVENTED, NEITHER, NEITHER)
    with pytest.warns(RuntimeWarning, match="leaves out 3 of 5 images.*ignore_empty=False"):
        assert computed(make(), output) == 1 / 2
    assert computed(make(ignore_empty=True), output) == 1 / 2
    assert computed(make(ignore_empty=False), output) == 3 / 5
    assert make().per_sample(output).nan_to_num(-1).tolist() == [1, 0, -1, -1, -1]
    assert computed(make(), batch_of(RIGHT, MISSED)) == 1 / 2


@distances
def test_distances_of_empty_masks(make):
    output = batch_of(RIGHT, MISSED, INVENTED, NEITHER)
    with pytest.warns(RuntimeWarning) as caught:
        assert computed(make(), output) == math.inf
    infinite, left_out = (str(each.message) for each in caught)
    assert "is infinite in 2 of 4 images" in infinite
    assert "empty_distance=" in infinite
    assert "leaves out 1 of 4 images" in left_out
    assert computed(make(empty_distance=math.inf), output) == math.inf
    assert computed(make(empty_distance=30), output) == 20
    assert computed(make(empty_distance=math.nan), output) == 0
    assert make().per_sample(output).nan_to_num(-1, -2).tolist() == [0, -2, -2, -1]


def test_a_mean_of_no_images_is_nan_with_a_warning():
    with pytest.warns(RuntimeWarning, match="is NaN, since every image was left out"):
        assert math.isnan(computed(MeanDice(ignore_empty=True), batch_of(INVENTED, NEITHER)))
    masks = torch.cat([MASK, EMPTY, MASK])[None]
    with pytest.warns(RuntimeWarning, match=r"is NaN at the places \[1\]"):
        assert computed(MeanIoU(reduction="mean_batch"), (masks, masks)).isnan().tolist() == [0, 1, 0]


def test_one_ranks_empty_mask_and_bad_value_reach_all(ranks):
    def job():
        is_last = world().rank == world().size - 1
        result = computed(HausdorffDistance(), batch_of(MISSED if is_last else RIGHT))
        with pytest.raises(ValueError, match=f"such as 0.5: 1 on rank {world().size - 1}"):
            computed(MeanDice(), batch_of((MASK / (1 + is_last), MASK)))
        return result

    with pytest.warns(RuntimeWarning, match=f"is infinite in 1 of {ranks.size} images"):
        assert ranks.run(job) == [math.inf] * ranks.size
    assert [len(texts) for texts in ranks.warnings] == [1] * ranks.size


@all_four
@pytest.mark.parametrize("side", [0, 1], ids=["y_pred", "y"])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: 4 * x - 2, lambda x: x.softmax(1), lambda x: (255 * x).byte()],
    ids=["logits", "shares", "255"],
)
def test_what_is_not_one_hot_raises_with_the_cure(make, side, spoil):
    output = list(planes())
    output[side] = spoil(output[side])
    message = f"images whose {['y_pred', 'y'][side]} has values .*AsDiscrete.*"
    with pytest.raises(ValueError, match=f"{message}: 13 on rank 0"):
        computed(make(), output)
    with pytest.raises(ValueError, match=message):
        make().per_sample(output)


@all_four
def test_label_maps_need_their_number_of_classes(make):
    labels = label_maps(9, 11)
    assert computed(make(num_classes=3), labels) == computed(make(), planes())
    assert computed(make(), (planes()[0], labels[1])) == computed(make(), planes())
    for metric in (make(), make(num_classes=2)):
        with pytest.raises(ValueError, match=r"needs num_classes\), such as 2"):
            computed(metric, labels)
    with pytest.raises(ValueError, match="If y_pred is a label map, give num_classes"):
        make().update((labels[0], planes()[1]))


@all_four
def test_nan_gives_nan_and_a_warning(make):
    y_pred, y = planes()
    y_pred[2, 1, 3, 3] = math.nan
    with pytest.warns(RuntimeWarning, match="samples with NaN: 1 on rank 0"):
        assert math.isnan(computed(make(), (y_pred, y)))


@pytest.mark.parametrize("make", [MeanDice, SurfaceDistance])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4, 4), (2, 4, 4)], "needs a channel too"),
        ([(2, 3, 4, 4), (2, 4, 4)], "needs a channel too"),
        ([(2, 3, 0, 4), (2, 3, 0, 4)], "must have the shape"),
        ([(2, 3, 4, 4), (2, 3, 4, 5)], "of one size"),
        ([(2, 3, 4, 4), (1, 3, 4, 4)], "as many images"),
        ([(2, 3, 4, 4), (2, 2, 4, 4)], "a channel for each of 3 classes"),
        ([(2, 4, 4, 4), (2, 4, 4, 4)], "scored classes so far"),
    ],
)
def test_a_wrong_shape_changes_nothing(make, shapes, message):
    expected = computed(metric := make(), planes())
    with pytest.raises(ValueError, match=message):
        metric.update(tuple(map(torch.ones, shapes)))
    assert metric.compute() == expected


def images_of_three_sizes():
    pairs = [label_maps(*size, images=1) for size in [(6, 7), (9, 5), (4, 4, 4)]]
    return tuple([one_hot(labels)[0] for labels in side] for side in zip(*pairs, strict=True))


@all_four
def test_lists_of_images_that_differ_in_size(make):
    y_pred, y = output = images_of_three_sizes()
    alone = [computed(make(), (a[None], b[None])) for a, b in zip(y_pred, y, strict=True)]
    assert make().per_sample(output).tolist() == alone
    mean = computed(make(), output)
    assert mean == pytest.approx(sum(alone) / 3, rel=1e-15)
    assert computed(make(), ([each.numpy() for each in y_pred], y)) == mean
    assert computed(MetricGroup({"it": make()}), output) == {"it": mean}
    assert computed(BySlice(make(), 2), (y_pred, y, ["a", "b", "c"])) == dict(zip("abc", alone, strict=True))


def test_one_bad_image_keeps_the_whole_list_out():
    metric, (y_pred, y) = MeanDice(), images_of_three_sizes()
    with pytest.raises(ValueError, match="of one size"):
        metric.update((y_pred, [*y[:2], y[2][:, 1:]]))
    with pytest.raises(ValueError, match="must be alike"):
        metric.update(([y_pred[0], y_pred[1][:2]], [y[0], y[1][:2]]))
    with pytest.raises(ValueError, match="y_pred has 3 and y has 2"):
        metric.update((y_pred, y[:2]))
    computed(metric, planes())
    assert metric.num_samples == 13


@all_four
def test_masks_that_require_gradients(make):
    y_pred, y = planes()
    expected = computed(make(), (y_pred, y))
    assert computed(make(), (y_pred.requires_grad_(), y)) == expected
    large = [each.repeat(100, 1, 1, 1)[:300] for each in (y_pred, y)]
    assert computed(make(), large) == computed(make(), [each.detach() for each in large])


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (MeanDice, {"reduction": "none"}, "Use per_sample"),
        (MeanDice, {"reduction": "median"}, "reduction must be one of"),
        (MeanDice, {"include_background": abs}, "include_background must be one of"),
        (MeanDice, {"num_classes": 0}, "at least 1"),
        (MeanDice, {"return_with_label": ["a", "a"]}, "distinct strings"),
        (MeanDice, {"per_component": True}, "does not support per_component"),
        (MeanIoU, {"get_not_nans": True}, "count those"),
        (MeanIoU, {"ignore_index": 0}, "Clear those voxels"),
        (MeanIoU, {"percentile": 95}, "no argument 'percentile'"),
        (HausdorffDistance, {"percentile": 101}, "from 0 to 100"),
        (HausdorffDistance, {"distance_metric": "cosine"}, "distance_metric must be one of"),
        (HausdorffDistance, {"distance_metric": "taxicab", "spacing": 2}, "takes no spacing"),
        (SurfaceDistance, {"spacing": (1, 0)}, "above 0"),
        (SurfaceDistance, {"spacing": math.inf}, "finite"),
        (SurfaceDistance, {"spacing": [[1, 1], [2, 2]]}, "a key of the output"),
        (SurfaceDistance, {"empty_distance": -1}, "at least 0"),
    ],
)
def test_bad_arguments(make, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(**arguments)


def test_a_state_loads_where_the_arguments_mean_the_same():
    expected = computed(metric := MeanDice(), planes())
    same = MeanDice(ignore_empty=True, save_details=False, get_not_nans=False, ignore_index=None)
    same.load_state_dict(metric.state_dict())
    assert same.compute() == expected
    with pytest.raises(ValueError, match="ignore_empty"):
        MeanDice(ignore_empty=False).load_state_dict(metric.state_dict())


def test_a_metric_with_a_column_can_be_copied():
    output = dict(zip(["y_pred", "y", "mm"], [*planes(), torch.ones(13, 1)], strict=True))
    expected = computed(metric := SurfaceDistance(spacing="mm"), output)
    for twin in (copy.copy(metric), pickle.loads(pickle.dumps(metric))):
        assert (computed(twin, output), twin.num_samples) == (expected, 26)


def test_details_have_the_images_of_each_rank_in_turn(ranks):
    def job():
        engine = Engine(lambda engine, batch: batch)
        MeanDice().attach(engine, "kept")
        MeanIoU(save_details=False).attach(engine, "not kept")
        own = [each[world().rank :: world().size].to(world().device) for each in planes()]
        state = engine.run([[each[:1] for each in own], [each[1:] for each in own]], max_epochs=2)
        return {name: scores.tolist() for name, scores in state.metric_details.items()}

    scores = MeanDice(reduction="mean_batch").per_sample(planes()).float()
    expected = torch.cat([scores[rank :: ranks.size] for rank in range(ranks.size)]).tolist()
    assert ranks.run(job) == [{"kept": expected}] * ranks.size


def test_details_make_no_difference_to_a_wrapper():
    engine, dice = Engine(lambda engine, batch: batch), MeanDice()
    output = tuple(map(one_hot, label_maps(6, 6, images=20)))
    dice.attach(engine, "dice")
    Bootstrap(dice, 20).attach(engine, "interval")
    interval = computed(Bootstrap(MeanDice(), 20), output)
    assert engine.run([output]).metrics["interval/low"] == interval.low
