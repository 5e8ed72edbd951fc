"""Metrics of generated images, on features that are extracted already, and kernel statistics."""

from functools import partial

import data
import torch
from libraries import namesakes, peer
from row import LARGE, SMALL, Row, by
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.inception import InceptionScore


def rows(device):
    yield _fid(device, SMALL, (64, 32), updates=500)
    yield _fid(device, LARGE, (256, 512), updates=16)
    yield _inception_score(device, SMALL, (64, 10), updates=500)
    yield _inception_score(device, LARGE, (256, 1000), updates=20)
    yield from _kernel_statistics(device, SMALL, (64, 32), updates=200)
    yield from _kernel_statistics(device, LARGE, (256, 768), updates=10)


def _fid(device, size, shape, updates):
    """torcheval's needs torchvision."""
    network = torch.nn.Identity()
    network.num_features = shape[1]
    theirs = FrechetInceptionDistance(network)
    update_one = theirs.update
    theirs.update = lambda generated, real: (update_one(generated, real=False), update_one(real, real=True))
    uses = [*namesakes("FID", device, num_features=shape[1]), peer(theirs, device)]
    return Row("FID", by(*shape), size, partial(data.vectors, *shape), uses, updates)


def _inception_score(device, size, shape, updates):
    """torchmetrics takes logits, so it has a softmax to do that the others are spared."""
    theirs = peer(
        InceptionScore(torch.nn.Identity(), splits=1),
        device,
        arguments=lambda probabilities: (probabilities.log(),),
        result=lambda mean_and_spread: mean_and_spread[0],
    )
    uses = [*namesakes("InceptionScore", device, num_features=shape[1]), theirs]
    return Row("InceptionScore", by(*shape), size, lambda: data.scores(*shape)[0].softmax(1), uses, updates)


def _kernel_statistics(device, size, shape, updates):
    def shifted():
        x, y = data.vectors(*shape)
        return x + 0.5, y

    for name, arguments in ("HSIC", {}), ("MaximumMeanDiscrepancy", {"var": float(shape[1])}):
        yield Row(name, by(*shape), size, shifted, namesakes(name, device, **arguments), updates)
