"""The detection metrics against pycocotools, and where it has no one answer, against fractions."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch

from instep.distributed import world
from instep.metrics import CommonObjectDetectionMetrics, ObjectDetectionAvgPrecisionRecall, Weighted
from instep.metrics.detection import coco, matching, outcomes
from instep.testing import check_metric

from catalogue import assert_close
from catalogue.detection import AREAS, coco_pair, coco_summary, evaluated, scenes
from kernel_paths import with_kernels, without_kernels

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*with equal scores")

SQUARE = [0, 0, 10, 10]


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def varied_scenes(seed, **options):
    sizes = {"images": 1 + seed % 7, "classes": 1 + seed % 3, "objects": seed % 11, "detections": 2 * seed}
    return scenes(seed, grid=8 * (seed % 4 > 0), areas=seed % 5 == 0, **sizes | options)


def varied_options(seed):
    random = np.random.RandomState(seed)
    return {
        "iou_thresholds": random.permutation([0, 0.1, 0.25, 1 / 3, 0.5, 0.75, 1])[: 1 + seed % 7].tolist(),
        "rec_thresholds": random.permutation([0, 0.1, 0.2, 0.5, 2 / 3, 1])[: 1 + seed % 6].tolist(),
        "max_detections_per_image_per_class": [1, 3, 100][seed % 3],
        "area_range": AREAS[seed % 4],
    }


def image(boxes, labels=None, **entries):
    return {"bbox": boxes, "labels": [0] * len(boxes) if labels is None else labels, **entries}


def at_half(y_pred, y, **options):
    return computed(ObjectDetectionAvgPrecisionRecall([0.5], **options), (y_pred, y))


@pytest.mark.parametrize("seed", range(30))
def test_the_summary_is_that_of_pycocotools(seed):
    output = varied_scenes(seed)
    with without_kernels():
        assert_close(computed(CommonObjectDetectionMetrics(), output), coco_summary(*output), 1e-12)


@pytest.mark.parametrize("seed", range(30))
def test_so_is_the_pair_with_any_arguments(seed):
    output, options = varied_scenes(seed), varied_options(seed)
    with without_kernels():
        result = computed(ObjectDetectionAvgPrecisionRecall(**options), output)
    assert_close(result, coco_pair(*output, **options), 1e-12, typed=True)


def test_more_than_a_hundred_detections_of_a_class():
    y_pred, y = output = scenes(3, images=2, classes=1, objects=40, detections=400)
    assert max(len(each["scores"]) for each in y_pred) > 200
    assert_close(computed(CommonObjectDetectionMetrics(), output), coco_summary(y_pred, y), 1e-12)
    options = {"max_detections_per_image_per_class": 200, "iou_thresholds": [0.8]}
    result = computed(ObjectDetectionAvgPrecisionRecall(**options), output)
    assert_close(result, coco_pair(y_pred, y, **options), 1e-12)


def test_overlaps_are_those_of_pycocotools():
    from pycocotools import mask

    (y_pred,), (y,) = scenes(4, images=1, objects=60, detections=60, grid=0)
    boxes = [
        torch.cat([each["bbox"][:, :2], each["bbox"].view(-1, 2, 2).diff(dim=1)[:, 0]], 1)
        for each in (y_pred, y)
    ]
    expected = mask.iou(*(each.numpy() for each in boxes), y["iscrowd"].tolist())
    overlaps = ObjectDetectionAvgPrecisionRecall().box_iou(y_pred["bbox"], y["bbox"], y["iscrowd"])
    assert np.count_nonzero(expected) > 100
    # A C compiler may fuse a product with a sum.
    assert overlaps.numpy() == pytest.approx(expected, rel=1e-15, abs=0)


def test_an_overlap_at_the_threshold_is_a_match():
    y = [image([SQUARE])]
    assert at_half([image([[0, 0, 10, 5]], scores=[1])], y) == (1, 1)
    assert at_half([image([[0, 0, 10, np.nextafter(5, 0)]], scores=[1])], y) == (0, 0)
    nine_tenths = [image([[0, 0, 10, 9]], scores=[1])]
    assert computed(ObjectDetectionAvgPrecisionRecall(), (nine_tenths, y)) == (0.9, 0.9)


def test_a_crowd_takes_any_number_of_detections_but_an_object_comes_first():
    y = [image([[0, 0, 100, 100], [0, 0, 10, 14]], iscrowd=[1, 0])]
    y_pred = [image([[20, 20, 30, 30], [40, 40, 50, 50], SQUARE], scores=[3, 2, 1])]
    assert at_half(y_pred, y) == (1, 1)


def test_a_class_without_objects_does_not_count_and_one_without_detections_is_0():
    assert at_half([image([SQUARE] * 2, [0, 5], scores=[1, 2])], [image([SQUARE] * 2, [0, 7])]) == (0.5, 0.5)


def test_a_given_area_decides_the_range():
    y_pred, y = [image([[0, 0, 50, 50]], scores=[1])], image([[0, 0, 50, 50]])
    assert at_half(y_pred, [y], area_range="small") == (-1, -1)
    assert at_half(y_pred, [y | {"area": [900]}], area_range="small") == (1, 1)
    assert at_half(y_pred * 2, [y, y | {"area": [900]}], area_range="medium") == (1, 1)


def with_ties_evenly_mixed(y_pred, y, threshold):
    """From the matches of pycocotools."""
    by_class, levels, results = {}, np.linspace(0, 1, 101), []
    for each in filter(None, evaluated(y_pred, y, iouThrs=[threshold], areaRng=[[0, 1e10]]).evalImgs):
        by_class.setdefault(each["category_id"], []).append(each)
    for images in by_class.values():
        objects = sum(int((each["gtIgnore"] == 0).sum()) for each in images)
        scores, matches, is_ignored = (
            np.concatenate([np.ravel(each[key]) for each in images])
            for key in ("dtScores", "dtMatches", "dtIgnore")
        )
        points, right, seen = [], 0, 0
        for score in sorted(set(scores[~is_ignored]), reverse=True):
            step = matches[(scores == score) & ~is_ignored] > 0
            hits = int(step.sum())
            for level in levels[(levels > right / objects) & (levels < (right + hits) / objects)]:
                found = Fraction(level) * objects
                points.append((level, found / (seen + (found - right) / hits * len(step))))
            right, seen = right + hits, seen + len(step)
            points.append((right / objects, Fraction(right, seen)))
        results += [max((p for recall, p in points if recall >= level), default=0) for level in levels]
    return float(sum(results) / len(results))


@pytest.mark.parametrize("seed", range(6))
def test_equal_scores_count_as_evenly_mixed(seed):
    y_pred, y = scenes(seed, score_levels=1 + seed)
    precision, recall = at_half(y_pred, y)
    theirs = coco_pair(y_pred, y, [0.5])
    assert precision == pytest.approx(with_ties_evenly_mixed(y_pred, y, 0.5), abs=1e-14)
    assert recall == pytest.approx(theirs[1], abs=1e-14)


def test_coarse_scores_stay_near_pycocotools_and_warn_where_their_order_matters(recwarn):
    """A detection is right as often as its score says. The ends of the steps alone would give 0.04 less."""
    random = np.random.RandomState(0)
    scores = random.rand(1500)
    is_right = random.rand(len(scores)) < scores
    coarse, fine = (
        [image(torch.tensor([SQUARE]), scores=score[None]) for score in each]
        for each in (torch.tensor(scores // 0.2), torch.tensor(scores).bfloat16())
    )
    y = [image(torch.tensor([SQUARE])[:count]) for count in is_right.astype(int)]
    assert at_half(fine, y) == pytest.approx(coco_pair(fine, y, [0.5]), abs=0.002)
    assert not [each for each in recwarn if each.category is RuntimeWarning]
    with pytest.warns(RuntimeWarning, match="their order could move the average precision"):
        assert at_half(coarse, y) == pytest.approx(coco_pair(coarse, y, [0.5]), abs=0.015)


@pytest.mark.parametrize("scale", [1, 3, 2.0**-70])
def test_weights_with_equal_scores_give_the_bits_of_repeated_images(scale):
    y_pred, y = scenes(2, score_levels=4)
    times = [1 + index % 3 for index in range(len(y))]
    repeated = [[each for each, n in zip(side, times, strict=True) for _ in range(n)] for side in (y_pred, y)]
    weighted = Weighted(ObjectDetectionAvgPrecisionRecall(), 2)
    expected = computed(ObjectDetectionAvgPrecisionRecall(), repeated)
    assert computed(weighted, (y_pred, y, [scale * n for n in times])) == expected


def test_equal_scores_give_one_result_however_the_images_arrive(ranks):
    output = scenes(1, images=9, score_levels=3)
    check_metric(lambda: ObjectDetectionAvgPrecisionRecall([0.5]), output, ranks=ranks)


def test_zeros_of_either_sign_and_infinities_are_equal_scores():
    for first, second in (0.0, -0.0), (-0.0, 0.0), (np.inf, np.inf), (-np.inf, -np.inf):
        y_pred = [image([SQUARE], scores=[first]), image([SQUARE], scores=[second])]
        assert at_half(y_pred, [image([SQUARE]), image([])]) == (0.5, 1)


def test_images_and_ranks_without_boxes(ranks):
    def job():
        device, results = world().device, []
        nothing = {"bbox": torch.zeros(0, 4, device=device), "scores": torch.tensor([]), "labels": []}
        found = {
            key: torch.tensor(rows, device=device) for key, rows in image([SQUARE], scores=[1.0]).items()
        }
        metric = ObjectDetectionAvgPrecisionRecall()
        for y_pred, y in (nothing, nothing), (found, nothing), (nothing, found), (found, found):
            metric.update(([y_pred], [y]) if world().rank == 0 else ([nothing], [nothing]))
            metric.update(([], []))
            results.append(metric.compute())
        return results, metric.num_samples

    expected = [(-1, -1), (-1, -1), (0, 0), (25.5 / 101, 0.5)], 4 * ranks.size
    assert ranks.run(job) == [expected] * ranks.size


def outcomes_of(output, **options):
    metric = ObjectDetectionAvgPrecisionRecall(**options) if options else CommonObjectDetectionMetrics()
    metric.update(output)
    (kept,) = metric.state_dict()["content"]["gathered"].values()
    return [column.tolist() for column in kept["columns"]]


@pytest.mark.parametrize("seed", range(30))
def test_the_kernel_gives_the_outcomes_of_the_plain_path(seed):
    output = varied_scenes(seed, objects=seed, score_levels=5 * (seed % 2))
    for options in {}, varied_options(seed):
        with without_kernels():
            expected = outcomes_of(output, **options)
        with with_kernels(), mock.patch.object(matching, "_match_in_rounds", None):
            assert outcomes_of(output, **options) == expected


@pytest.mark.parametrize("size", [1, 5, 40])
def test_the_size_of_the_pieces_makes_no_difference(size):
    output = scenes(2, images=5, classes=2, objects=12, detections=30)
    with without_kernels():
        expected = computed(CommonObjectDetectionMetrics(), output)
        with (
            mock.patch.object(matching, "_PAIRS_AT_A_TIME", size),
            mock.patch.object(outcomes, "_CELLS_AT_A_TIME", 30 * size),
        ):
            assert computed(CommonObjectDetectionMetrics(), output) == expected


def test_the_summary_matches_once_and_keeps_23_bytes_of_a_box():
    y_pred, y = scenes(0)
    metric = CommonObjectDetectionMetrics()
    with mock.patch.object(coco, "match", wraps=matching.match) as match:
        computed(metric, (y_pred, y))
    assert match.call_count == 1
    (kept,) = metric.state_dict()["content"]["gathered"].values()
    rows = len(y) + sum(len(each["bbox"]) for each in y_pred + y)
    assert sum(column.nbytes for column in kept["columns"]) == 23 * rows


def test_the_stored_format():
    """An image, an object, a hit up to 0.7, and a false alarm, all of them small."""
    output = [image([[0, 0, 10, 7.2], [20, 20, 30, 30]], [3, 3], scores=[0.75, 0.5])], [image([SQUARE], [3])]
    assert outcomes_of(output) == [
        [0, 3, 3, 3],
        [0, 0, 0.75, 0.5],
        [-1, -1, 0, 1],
        [[0] * 5, [255, 255, 15, 0, 0], [31, 124, 0, 0, 0], [0] * 5],
        [[0] * 5, [0] * 5, [224, 131, 15, 0, 0], [255, 255, 15, 0, 0]],
    ]


def test_the_parts_of_the_summary_have_ignites_names():
    output = scenes(5, detections=40)
    computed(whole := CommonObjectDetectionMetrics(), output)
    options = {key: {"area_range": area} for key, area in zip("SML", AREAS[1:], strict=True)}
    options |= {str(most): {"max_detections_per_image_per_class": most} for most in (1, 10)}
    assert {key: part.compute() for key, part in whole.metrics.items()} == {
        key: computed(ObjectDetectionAvgPrecisionRecall(**each), output) for key, each in options.items()
    }
    assert whole.ap_50_95.compute() == computed(ObjectDetectionAvgPrecisionRecall(), output)
