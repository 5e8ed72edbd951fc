"""Seeded comparisons with MONAI itself, which works in float32."""

import inspect
import math

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from instep.metrics import segmentation

from catalogue import assert_close
from catalogue.segmentation import label_maps, one_hot

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = {
    "MeanDice": ("DiceMetric", "MeanDice"),
    "MeanIoU": ("MeanIoU", "MeanIoUHandler"),
    "HausdorffDistance": ("HausdorffDistanceMetric", "HausdorffDistance"),
    "SurfaceDistance": ("SurfaceDistanceMetric", "SurfaceDistance"),
}
METRICS = ["euclidean", "euclidean", "chessboard", "taxicab"]
OPTIONS = {
    "MeanDice": {"ignore_empty": [True, False]},
    "MeanIoU": {"ignore_empty": [True, False]},
    "HausdorffDistance": {
        "distance_metric": METRICS,
        "percentile": [None, 0, 37.5, 95, 100],
        "directed": [True, False],
    },
    "SurfaceDistance": {"distance_metric": METRICS, "symmetric": [True, False]},
}


@pytest.fixture(scope="module")
def monai():
    return pytest.importorskip("monai")


def drawn_masks(random, seed):
    """In some draws, some masks are empty or fill the image. The first image has every class."""
    size = random.randint(1, 12, random.choice([2, 3])) + 2
    size[0] = 1 if seed % 7 == 0 else size[0]
    masks = [one_hot(labels) for labels in label_maps(*size, seed=seed, images=4)]
    for mask in masks if seed % 2 else ():
        for image, label in np.argwhere(random.rand(3, 3) < 0.4):
            mask[1 + image, label] = float(random.rand() < 0.2)
    return [mask[:, 1:2] for mask in masks] if seed % 5 == 0 else masks


@pytest.mark.parametrize("name", NAMES)
def test_random_masks_and_options(monai, name):
    for seed in range(40):
        random = np.random.RandomState(seed)
        y_pred, y = drawn_masks(random, seed)
        choices = OPTIONS[name] | {
            "include_background": [True, False],
            "reduction": ["mean", "mean", "mean_batch", "sum", "sum_batch"],
        }
        options = {key: values[random.randint(len(values))] for key, values in choices.items()}
        spacing = {}
        if options.get("distance_metric") == "euclidean":
            spacing["spacing"] = [None, 0.8, random.uniform(0.3, 4, y.ndim - 2).tolist()][seed % 3]
        theirs = getattr(monai.metrics, NAMES[name][0])(**options)
        by_class = theirs(y_pred, y, **spacing).clone()
        ours = getattr(segmentation, name)(**options, **spacing)
        dtype = [torch.float32, torch.bool, torch.uint8, torch.int64, torch.bfloat16][seed % 5]
        ours.update((y_pred.to(dtype), y.to(dtype)))
        assert_close(ours.compute(), theirs.aggregate().squeeze(), 1e-5)
        ours.reset()
        ours.reduction = "mean_batch"
        assert_close(ours.per_sample((y_pred, y)), by_class.squeeze(1), 1e-5)


@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)], ids=["y_pred", "y", "both"])
@pytest.mark.parametrize("include_background", [True, False])
def test_label_maps(monai, sides, include_background):
    output = [x.float() if side in sides else one_hot(x) for side, x in enumerate(label_maps(7, 6, 5))]
    options = {"include_background": include_background, "num_classes": 3 if 0 in sides else None}
    theirs, ours = monai.metrics.DiceMetric(**options), segmentation.MeanDice(**options)
    theirs(*output)
    ours.update(output)
    assert ours.compute() == pytest.approx(theirs.aggregate().item(), abs=1e-6)


def decollated(monai):
    """Two batches of MetaTensors, which differ in size and spacing."""
    samples = []
    for seed, size in enumerate([(8, 9, 4), (8, 9, 4), (5, 12, 6)]):
        affine = torch.diag(torch.tensor([1.0 + seed, 0.5, 2.0, 1.0]))
        masks = (one_hot(labels)[0] for labels in label_maps(*size, seed=seed, images=1))
        samples.append(
            {key: monai.data.MetaTensor(x, affine) for key, x in zip(["pred", "label"], masks, strict=True)}
        )
    return [samples[:1], samples[1:]]


@pytest.mark.parametrize("reduction", ["mean", "mean_batch"])
@pytest.mark.parametrize("name", NAMES)
def test_in_place_of_its_handler(monai, name, reduction):
    engine = Engine(lambda engine, batch: batch)
    options = {
        "reduction": monai.utils.MetricReduction(reduction),
        "output_transform": monai.handlers.from_engine(["pred", "label"]),
    }
    getattr(monai.handlers, NAMES[name][1])(**options).attach(engine, "theirs")
    getattr(segmentation, name)(**options).attach(engine, "ours")
    state = engine.run(decollated(monai))
    assert (type(state.metrics["ours"]) is float) == (type(state.metrics["theirs"]) is float)
    assert_close(state.metrics["ours"], state.metrics["theirs"], 1e-6)
    assert_close(state.metric_details["ours"], state.metric_details["theirs"], 1e-6)


@pytest.mark.parametrize("names", [True, ["liver", "spleen"]])
def test_return_with_label(monai, names):
    output = tuple(map(one_hot, label_maps(8, 8)))
    options = {"include_background": False, "reduction": "mean_batch", "return_with_label": names}
    theirs, ours = monai.metrics.DiceMetric(**options), segmentation.MeanDice(**options)
    theirs(*output)
    ours.update(output)
    # MONAI rounds these to four places.
    assert {name: round(score, 4) for name, score in ours.compute().items()} == theirs.aggregate()


def test_the_spacing_of_each_meta_tensor(monai):
    engine, theirs = Engine(lambda engine, batch: batch), monai.metrics.HausdorffDistanceMetric(percentile=95)
    segmentation.HausdorffDistance(
        percentile=95,
        output_transform=monai.handlers.from_engine(["pred", "label"]),
        spacing=lambda output: [sample["label"].pixdim for sample in output],
    ).attach(engine, "distance")
    for sample in (sample for batch in decollated(monai) for sample in batch):
        theirs(sample["pred"][None], sample["label"][None], spacing=sample["label"].pixdim.tolist())
    assert engine.run(decollated(monai)).metrics["distance"] == pytest.approx(theirs.aggregate().item())


@pytest.mark.parametrize("name", NAMES)
def test_a_mean_of_no_images_is_nan_where_monai_gives_0(monai, name):
    theirs, ours = getattr(monai.metrics, NAMES[name][0])(), getattr(segmentation, name)()
    theirs(*(output := torch.zeros(2, 3, 1, 4, 4).unbind()))
    ours.update(output)
    assert theirs.aggregate().item() == 0
    assert math.isnan(ours.compute())


@pytest.mark.parametrize("name", NAMES)
def test_it_has_the_arguments_of_its_handler_in_their_order(monai, name):
    def defaults(cls):
        parameters = inspect.signature(cls.__init__).parameters.values()
        positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        return [(each.name, callable(each.default) or each.default) for each in positional]

    assert defaults(getattr(segmentation, name)) == defaults(getattr(monai.handlers, NAMES[name][1]))
