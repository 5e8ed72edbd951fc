"""Many values for each sample: embeddings, logits and images."""

import math
from functools import partial

import data
import ignite.metrics
import torcheval.metrics as te
import torchmetrics as tm
from libraries import like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by

import instep.metrics


def rows(device):
    yield _wide_error(device, "MeanSquaredError", (16, 65536), tm.MeanSquaredError(), te.MeanSquaredError())
    yield _wide_error(device, "MeanAbsoluteError", (8, 3, 256, 256), tm.MeanAbsoluteError())
    yield from _distances(device, SMALL, (64, 32), updates=500)
    yield from _distances(device, LARGE, (256, 768), updates=50, floor=1)
    yield from _divergences(device, SMALL, (64, 10), updates=500)
    yield from _divergences(device, LARGE, (256, 1000), updates=20, floor=0.5)
    yield _psnr(device, SMALL, (4, 3, 32, 32), updates=500)
    yield _psnr(device, LARGE, (8, 3, 256, 256), updates=8, floor=1.5)
    yield _ssim(device, SMALL, (4, 3, 32, 32), updates=40)
    yield _ssim(device, LARGE, (4, 3, 256, 256), updates=2)


def _wide_error(device, name, shape, *peers):
    elements = math.prod(shape[1:])
    uses = [
        like_ignite(getattr(instep.metrics, name)(device=device, divide_by="elements")),
        like_ignite(getattr(ignite.metrics, name)(device=device), result=lambda total: total / elements),
        *(peer(metric, device) for metric in peers),
    ]
    return Row(name, by(*shape), LARGE, partial(data.values, *shape), uses, updates=20, floor=1.5)


def _distances(device, size, shape, **options):
    cosine = peer(tm.CosineSimilarity(reduction="mean"), device)
    for name, peers in ("CosineSimilarity", [cosine]), ("MeanPairwiseDistance", []):
        uses = [*namesakes(name, device), *peers]
        yield Row(name, by(*shape), size, partial(data.vectors, *shape), uses, **options)


def _divergences(device, size, shape, updates, floor=0):
    def row(name, uses, floor=0):
        return Row(name, by(*shape), size, partial(data.vectors, *shape), uses, updates, floor)

    yield row("Entropy", namesakes("Entropy", device), floor)
    yield row("KLDivergence", divergence("KLDivergence", tm.KLDivergence, device), floor)
    yield row("JSDivergence", divergence("JSDivergence", tm.regression.JensenShannonDivergence, device))
    yield row("MutualInformation", namesakes("MutualInformation", device))


def divergence(name, torchmetrics, device):
    """torchmetrics takes log-probabilities, the target's first."""
    theirs = peer(
        torchmetrics(log_prob=True),
        device,
        convert=lambda y_pred, y: (y.log_softmax(1), y_pred.log_softmax(1)),
    )
    return [*namesakes(name, device), theirs]


def _psnr(device, size, shape, **options):
    uses = [
        *namesakes("PSNR", device, data_range=1.0),
        peer(tm.image.PeakSignalNoiseRatio(data_range=1.0, dim=(1, 2, 3)), device),
        peer(te.PeakSignalNoiseRatio(1.0), device, unlike="it pools the errors of all images."),
    ]
    return Row("PSNR", by(*shape), size, partial(data.images, *shape), uses, **options)


def _ssim(device, size, shape, **options):
    uses = [
        *namesakes("SSIM", device, data_range=1.0),
        peer(tm.image.StructuralSimilarityIndexMeasure(data_range=1.0), device),
    ]
    return Row("SSIM", by(*shape), size, partial(data.images, *shape), uses, **options)
