"""Distances and distributions."""

import math

import numpy as np
import torch
from scipy import special, stats
from scipy.spatial import distance

from catalogue import Row, exact_mean, seeded


def normal(*shape):
    return lambda: tuple(2 * torch.randn(23, *shape, generator=seeded(seed)) for seed in (21, 22))


def row(name, reference, data, options="", splits=True, **arguments):
    return Row(name, options, lambda m: getattr(m, name)(**arguments), data, reference, splits=splits)


def variation(name, options, reference, data, **arguments):
    return row(name, reference, data, options, splits=False, **arguments)


def pairwise(p=2, eps=1e-6):
    return lambda y_pred, y: np.linalg.norm(y_pred - y + eps, p, axis=-1).sum() / len(y)


def cosine(y_pred, y):
    return exact_mean([1 - distance.cosine(a.ravel(), b.ravel()) for a, b in zip(y_pred, y, strict=True)])


def probabilities(logits):
    return np.moveaxis(special.softmax(logits, axis=1), 1, -1).reshape(-1, logits.shape[1])


def entropy(y_pred, _):
    return exact_mean(stats.entropy(probabilities(y_pred), axis=1))


def mutual_information(y_pred, y):
    return stats.entropy(probabilities(y_pred).mean(0)) - entropy(y_pred, y)


def kullback_leibler(y_pred, y):
    return exact_mean(stats.entropy(probabilities(y), probabilities(y_pred), axis=1))


def jensen_shannon(y_pred, y):
    return exact_mean(distance.jensenshannon(probabilities(y), probabilities(y_pred), axis=1) ** 2)


def with_classes_last(name, reference):
    return Row(
        name,
        "class_dim",
        lambda m: getattr(m, name)(class_dim=-1),
        normal(3, 5),
        lambda *sides: reference(*(side.swapaxes(1, 2) for side in sides)),
        like_ignite=False,
        splits=False,
    )


OF_LOGITS = {
    "Entropy": entropy,
    "JSDivergence": jensen_shannon,
    "KLDivergence": kullback_leibler,
    "MutualInformation": mutual_information,
}

ROWS = [
    row("MeanPairwiseDistance", pairwise(), normal(7)),
    *(
        variation("MeanPairwiseDistance", f"p={p}", pairwise(p), normal(7), p=p)
        for p in (0.5, 1, 3, math.inf)
    ),
    variation("MeanPairwiseDistance", "eps", pairwise(eps=0.5), normal(7), eps=0.5),
    variation("MeanPairwiseDistance", "several vectors", pairwise(), normal(3, 5)),
    variation("MeanPairwiseDistance", "one number", pairwise(), normal(1)),
    row("CosineSimilarity", cosine, normal(3, 5)),
    variation("CosineSimilarity", "eps", lambda p, y: exact_mean((p * y).sum(1)) / 400, normal(7), eps=20.0),
    *(row(name, reference, normal(7)) for name, reference in OF_LOGITS.items()),
    *(variation(name, "positions", reference, normal(5, 3, 3)) for name, reference in OF_LOGITS.items()),
    with_classes_last("MutualInformation", mutual_information),
    with_classes_last("KLDivergence", kullback_leibler),
]
