"""Distances between surfaces, and the spacing that scales them."""

import math
import sys
from functools import partial

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from instep.distributed import world
from instep.metrics import BySlice, MetricGroup, Weighted
from instep.metrics.segmentation import HausdorffDistance, MeanDice, SurfaceDistance, surfaces

from catalogue.segmentation import both_ways, by_image, label_maps, one_hot, planes

SPACINGS = torch.linspace(0.5, 3, 26, dtype=torch.float64).view(13, 2)


def computed(metric, output):
    metric.update(output)
    return metric.compute()


@pytest.mark.parametrize("cost", [0, math.inf], ids=["tree", "transform"])
@pytest.mark.parametrize("size", [(1, 20), (24, 17), (9, 1, 12), (10, 11, 12)])
def test_both_searches_find_the_nearest_voxel(cost, size, monkeypatch):
    monkeypatch.setattr(surfaces, "_COST_OF_SEARCH", cost)
    monkeypatch.setattr(surfaces, "_COST_OF_POINT", cost)
    y_pred, y = label_maps(*size, images=3)
    spacing = (3.1, 0.4, 1.0)[: len(size)]
    expected = by_image(partial(both_ways, spacing=spacing), 1)(y_pred.numpy(), y.numpy())
    metric = SurfaceDistance(symmetric=True, spacing=spacing, num_classes=3)
    assert computed(metric, (y_pred, y)) == pytest.approx(expected, rel=1e-12)


def each_with_its_own_spacing():
    images = zip(*planes(), SPACINGS, strict=True)
    return [computed(SurfaceDistance(spacing=size), (y_pred[None], y[None])) for y_pred, y, size in images]


def spaced(rows=slice(None)):
    y_pred, y = planes()
    return {"y_pred": y_pred[rows], "y": y[rows], "mm": SPACINGS[rows], "half": (torch.arange(13) % 2)[rows]}


def test_a_column_gives_each_image_its_spacing():
    expected, metric = each_with_its_own_spacing(), partial(SurfaceDistance, spacing="mm")
    assert metric().per_sample(spaced()).tolist() == expected
    mean = computed(metric(), spaced())
    assert mean == pytest.approx(np.mean(expected), rel=1e-14)
    assert computed(SurfaceDistance(spacing=lambda output: output[2]), (*planes(), SPACINGS)) == mean
    odd = computed(metric(), spaced(slice(1, None, 2)))
    assert computed(BySlice(metric(), "half"), spaced())[1] == odd
    assert computed(Weighted(metric(), "half"), spaced()) == odd

    engine = Engine(lambda engine, batch: batch)
    MetricGroup({"in a group": metric(), "dice": MeanDice()}).attach(engine, "group")
    metric(output_transform=lambda output: (list(output["y_pred"]), output["y"])).attach(engine, "lists")
    (2 * metric()).attach(engine, "twice")
    results = engine.run([spaced(slice(4)), spaced(slice(4, None))]).metrics
    assert (results["in a group"], results["lists"], results["twice"]) == (mean, mean, 2 * mean)


def test_a_column_of_single_numbers():
    output = spaced() | {"mm": [[2]] * 13}
    assert computed(HausdorffDistance(spacing="mm"), output) == 2 * computed(HausdorffDistance(), planes())


def test_a_column_across_ranks(ranks):
    def job():
        own = spaced(slice(world().rank, None, world().size)) | {
            "mm": SPACINGS.float()[world().rank :: world().size]
        }
        return computed(SurfaceDistance(spacing="mm"), {key: x.to(world().device) for key, x in own.items()})

    expected = computed(SurfaceDistance(spacing="mm"), spaced() | {"mm": SPACINGS.float()})
    assert ranks.run(job) == [expected] * ranks.size


@pytest.mark.parametrize("size", [0, -1, math.nan, math.inf])
def test_a_bad_size_in_a_column_raises_at_compute(size):
    sizes = SPACINGS.clone()
    sizes[3, 1] = size
    with pytest.raises(ValueError, match="images whose spacing is not finite and above 0: 1 on rank 0"):
        computed(HausdorffDistance(spacing="mm"), spaced() | {"mm": sizes})


def test_a_spacing_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="spacing has 3 sizes, but y has 2 axes"):
        HausdorffDistance(spacing=(1, 2, 3)).update(planes())
    with pytest.raises(ValueError, match=r"1 or 2 sizes for each of 13 images, got \(12, 2\)"):
        HausdorffDistance(spacing="mm").update(spaced() | {"mm": SPACINGS[1:]})


def test_a_size_for_each_axis_is_not_taken_for_one_for_each_image():
    with pytest.raises(ValueError, match=r"a row for each image.* got \(2,\)"):
        HausdorffDistance(spacing="mm").update(spaced(slice(2)) | {"mm": (1.0, 5.0)})


@pytest.mark.parametrize("column", ["mm", lambda batch: batch["mm"]], ids=["key", "function"])
def test_collated_tuples_are_not_taken_for_a_row_for_each_image(column):
    y_pred, y = planes()
    batch = torch.utils.data.default_collate(
        [{"y_pred": y_pred[i], "y": y[i], "mm": (1.0, 5.0)} for i in (0, 1)]
    )
    with pytest.raises(TypeError, match="axes of collated tuples"):
        HausdorffDistance(spacing=column).update(batch)


def test_without_scipy_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.ndimage", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'instep\[surfaces\]'"):
        HausdorffDistance()
    assert computed(MeanDice(), [one_hot(label_maps(4, 4)[0])] * 2) == 1
