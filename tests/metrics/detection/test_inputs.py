"""The forms that boxes may take, bad ones, and the ways in which they reach a metric."""

import math
import warnings
from operator import itemgetter

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError

from instep.distributed import world
from instep.metrics import (
    Bootstrap,
    BySlice,
    CommonObjectDetectionMetrics,
    MeanAveragePrecision,
    MetricGroup,
    ObjectDetectionAvgPrecisionRecall,
    Weighted,
    coco_tensor_list_to_dict_list,
)

from catalogue.detection import scenes

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*with equal scores")

Pair = ObjectDetectionAvgPrecisionRecall
TARGET = {"bbox": [[0, 0, 10, 10]], "labels": [1]}
FOUND = TARGET | {"scores": [0.5]}
NOTHING = {"bbox": [], "labels": [], "scores": []}


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def converted(output, convert):
    return tuple([{key: convert(rows) for key, rows in image.items()} for image in side] for side in output)


def as_tensors(y_pred, y):
    sides = (y_pred, ["bbox", "scores", "labels"]), (y, ["bbox", "labels", "iscrowd"])
    return tuple([torch.column_stack([image[key] for key in keys]) for image in side] for side, keys in sides)


class Boxes(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.tolist,
        torch.Tensor.numpy,
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        lambda rows: rows.float().requires_grad_(),
        lambda rows: rows.as_subclass(Boxes),
    ],
)
def test_any_dtype_gives_the_same(convert):
    output = scenes(0, score_levels=64)
    expected = computed(Pair(), output)
    with torch.autocast("cpu"):
        assert computed(Pair(), converted(output, convert)) == expected


def test_unlike_dtypes_in_one_batch_are_not_rounded():
    far = {"bbox": torch.tensor([[4001, 4001, 4003, 4003]]), "labels": [1], "scores": [1]}
    near = FOUND | {"bbox": torch.tensor(FOUND["bbox"], dtype=torch.bfloat16)}
    assert computed(Pair(), ([near, far], [TARGET, far])) == (1, 1)


def test_the_helper_gives_ignites_dicts_and_the_metrics_take_them():
    from ignite.metrics.vision import object_detection_average_precision_recall as theirs

    y_pred, y = scenes(0)
    tensors = as_tensors(y_pred, y)
    for output in tensors, (tensors[0], [each[:, :5] for each in tensors[1]]), (y_pred, tensors[1]):
        ours, wanted = coco_tensor_list_to_dict_list(output), theirs.coco_tensor_list_to_dict_list(output)
        assert converted(ours, torch.Tensor.tolist) == converted(wanted, torch.Tensor.tolist)
    assert computed(Pair(), coco_tensor_list_to_dict_list(tensors)) == computed(Pair(), (y_pred, y))


def test_the_helper_takes_each_image_as_it_is():
    y = [torch.tensor([]), torch.ones(1, 5), torch.ones(1, 6)]
    assert ["iscrowd" in each for each in coco_tensor_list_to_dict_list(([], y))[1]] == [False, False, True]
    with pytest.raises(ValueError, match=r"y_pred must have a row of 6 numbers.*\(1, 5\)"):
        coco_tensor_list_to_dict_list(([torch.ones(1, 5)], y))


@pytest.mark.parametrize("form", ["pair", "dict", "tensors"])
def test_attached_alone_and_in_a_group(form):
    y_pred, y = scenes(0)
    batches = [(y_pred[start : start + 5], y[start : start + 5]) for start in range(0, len(y), 5)]
    steps = {"pair": lambda *pair: pair, "dict": lambda a, b: {"y_pred": a, "y": b}, "tensors": as_tensors}
    options = {"output_transform": coco_tensor_list_to_dict_list} if form == "tensors" else {}
    engine = Engine(lambda _, batch: steps[form](*batch))
    CommonObjectDetectionMetrics(**options).attach(engine, "coco")
    MetricGroup({"all": Pair(), "small": Pair(area_range="small")}, **options).attach(engine, "group")
    results = engine.run(batches).metrics
    assert results["coco"] == computed(CommonObjectDetectionMetrics(), (y_pred, y))
    assert results["all"] == (results["AP@50..95"], results["AR-100"])
    assert results["small"] == (results["AP-S"], results["AR-S"])


@pytest.mark.parametrize(
    ("y_pred", "y", "error", "message"),
    [
        ([FOUND], [TARGET] * 2, ValueError, "y_pred has 1 images, but y has 2"),
        (FOUND, TARGET, TypeError, "y_pred must be a list with a dict for each image"),
        ([FOUND], [torch.ones(1, 5)], TypeError, "coco_tensor_list_to_dict_list"),
        ([FOUND, TARGET], [TARGET] * 2, ValueError, "y_pred needs the key 'scores'"),
        (
            [FOUND],
            [{"boxes": [], "labels": []}],
            ValueError,
            r"y needs the key 'bbox'.*\['boxes', 'labels'\]",
        ),
        ([FOUND | {"bbox": [0, 0, 1, 1]}], [TARGET], ValueError, r"shape \(boxes, 4\), got \(4,\)"),
        (
            [FOUND | {"scores": [1, 2]}],
            [TARGET],
            ValueError,
            r"'scores' must have the shape \(1,\), got \(2,\)",
        ),
        ([FOUND], [TARGET | {"iscrowd": 0}], ValueError, r"'iscrowd' must have the shape \(1,\)"),
        ([FOUND], [TARGET | {"labels": ["cat"]}], TypeError, "'labels' in y must be a tensor"),
        ([FOUND | {"scores": torch.tensor([1j])}], [TARGET], TypeError, "real numbers"),
    ],
)
def test_a_bad_batch_raises_and_changes_nothing(y_pred, y, error, message):
    metric = Pair()
    metric.update(([FOUND], [TARGET]))
    with pytest.raises(error, match=message):
        metric.update((y_pred, y))
    assert (metric.compute(), metric.num_samples) == ((1, 1), 1)


BAD_TARGETS = [
    ({"labels": [80]}, "target labels outside 0 to 79 (see num_classes), such as 80"),
    ({"labels": [-1]}, "such as -1"),
    ({"labels": [0.5]}, "such as 0.5"),
    ({"bbox": [[5, 5, 3, 9]]}, "target boxes with x2 < x1 or y2 < y1"),
    ({"bbox": [[0, 0, math.nan, 9]]}, "targets with NaN"),
    ({"bbox": [[0, 0, math.inf, 0]]}, "an infinite box"),
    ({"iscrowd": [math.nan]}, "targets with NaN"),
    ({"area": [-1]}, "a negative area"),
]
BAD_DETECTIONS = [
    ({"labels": [80]}, "predicted labels outside 0 to 79", "(1.0, 1.0)"),
    ({"labels": [math.nan]}, "which it leaves out", "(1.0, 1.0)"),
    ({"bbox": [[9, 9, 1, 1]], "scores": [1]}, "predicted boxes with x2 < x1 or y2 < y1", "(0.5, 1.0)"),
    ({"scores": [math.nan]}, "detections with NaN", "(nan, nan)"),
    ({"bbox": [[-math.inf, 0, 9, 9]]}, "an infinite box", "(nan, nan)"),
]


def test_a_bad_target_on_one_rank_raises_on_all(ranks):
    def job():
        messages = []
        for bad, _ in BAD_TARGETS:
            metric = Pair()
            metric.update(([FOUND], [TARGET | bad if world().rank == world().size - 1 else TARGET]))
            with pytest.raises(ValueError, match=f"1 on rank {world().size - 1}") as raised:
                metric.compute()
            messages.append(str(raised.value))
        return messages

    for messages in ranks.run(job):
        assert all(text in message for (_, text), message in zip(BAD_TARGETS, messages, strict=True))


@pytest.mark.parametrize(("bad", "message", "result"), BAD_DETECTIONS)
def test_a_bad_detection_warns(bad, message, result):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert repr(computed(Pair(), ([FOUND, FOUND | bad], [TARGET, NOTHING]))) == result
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"iou_thresholds": 0.5}, TypeError, "iou_thresholds must be a list or a tensor"),
        ({"iou_thresholds": []}, ValueError, "one or more"),
        ({"iou_thresholds": [50]}, ValueError, "between 0 and 1"),
        ({"rec_thresholds": [0.5, math.nan]}, ValueError, "between 0 and 1"),
        ({"rec_thresholds": torch.zeros(2, 2)}, ValueError, "flat list"),
        ({"area_range": "tiny"}, ValueError, "area_range must be one of 'all', 'small'"),
        ({"num_classes": 0}, ValueError, "at least 1"),
        ({"num_classes": 2**31 + 1}, ValueError, "at most"),
        ({"max_detections_per_image_per_class": 0}, ValueError, "at least 1"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        Pair(**options)


def test_the_number_of_classes_sizes_nothing():
    last = {"labels": [2**31 - 1]}
    output = [FOUND, FOUND | last], [TARGET | last] * 2
    assert computed(Pair(num_classes=2**31), output) == (51 / 101, 0.5)


def test_without_images_there_is_no_result():
    with pytest.raises(NotComputableError):
        computed(Pair(), ([], []))


def test_a_state_loads_with_the_same_thresholds_in_any_form():
    computed(saved := Pair(torch.tensor([0.75, 0.5])), ([FOUND], [TARGET]))
    (same := Pair([0.5, 0.75])).load_state_dict(saved.state_dict())
    assert same.compute() == (1, 1)
    with pytest.raises(ValueError, match="iou_thresholds"):
        Pair(np.array([0.5, 0.6])).load_state_dict(saved.state_dict())


def test_ignites_states_hold_no_samples_and_load():
    members = {"metrics": {key: {} for key in ("S", "M", "L", "1", "10")}, "ap_50_95": {}}
    for metric, state in (Pair(), {}), (CommonObjectDetectionMetrics(), members):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            metric.load_state_dict({"__metric_state_per_rank": [state]})
        computed(metric, ([FOUND], [TARGET]))
        assert metric.num_samples == 1


def test_setting_an_attribute_takes_effect_or_is_refused():
    metric = Pair()
    metric.rec_thresholds = [0.5, 1]
    assert computed(metric, ([FOUND, NOTHING], [TARGET] * 2)) == (0.5, 0.5)
    with pytest.raises(AttributeError, match="upright boxes"):
        metric.box_iou = torch.cdist


def test_a_part_without_objects_has_nan_and_not_minus_one():
    output = [FOUND, FOUND], [TARGET, NOTHING]
    assert repr(Pair().per_sample(output).tolist()) == "[[1.0, 1.0], [nan, nan]]"
    with pytest.warns(RuntimeWarning, match="no objects to find"):
        assert repr(dict(computed(BySlice(Pair(), 2), (*output, ["a", "b"])))) == (
            "{'a': (1.0, 1.0), 'b': (nan, nan)}"
        )
    with pytest.warns(RuntimeWarning):
        _, recall = computed(Bootstrap(Pair(), resamples=20), output)
    assert (recall.low, recall.high) == (1, 1)


def test_wrappers_take_tensors_through_the_helper_and_count_images():
    y_pred, y = scenes(0, images=4, objects=9)
    for image in y_pred:
        image |= {key: y_pred[0][key][:4] for key in image}
    columns = {"boxes": as_tensors(y_pred, y), "site": [0, 1, 1, 1], "weight": [1, 2, 0, 1]}
    metric = Pair(output_transform=lambda output: coco_tensor_list_to_dict_list(output["boxes"]))
    result = computed(BySlice(Weighted(metric, "weight"), "site"), columns)
    assert result[1] == computed(Pair(), tuple(map(itemgetter(1, 1, 3), (y_pred, y))))
    assert result.num_samples == {0: 1, 1: 2}


@pytest.mark.parametrize(
    ("base", "hook"), [(Pair, "_match_area_range"), (MeanAveragePrecision, "_compute_average_precision")]
)
def test_a_private_hook_of_ignites_is_not_passed_over_in_silence(base, hook):
    with pytest.warns(UserWarning, match=f"Own defines {hook}, which instep never calls"):
        type("Own", (base,), {hook: lambda *_: 0})()
