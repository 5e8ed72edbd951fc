"""Scores of a clustering."""

from functools import partial

import torch
import torchmetrics.clustering as tm
from libraries import namesakes, peer
from row import LARGE, SMALL, Row, by

_CLUSTERS = 10


def rows(device):
    for size, shape, updates in (SMALL, (64, 16), 500), (LARGE, (4096, 128), 25):
        for name in "CalinskiHarabaszScore", "DaviesBouldinScore":
            yield _row(name, device, size, shape, updates, peer(getattr(tm, name)(), device))
    # Its time grows with the square of the number of samples.
    yield _row("SilhouetteScore", device, SMALL, (64, 16), 20)
    yield _row("SilhouetteScore", device, LARGE, (1024, 128), 4)


def _row(name, device, size, shape, updates, *peers):
    uses = [*namesakes(f"clustering.{name}", device), *peers]
    work = f"{shape[0] * updates:,} samples in batches of {by(*shape)}"
    return Row(name, work, size, partial(_clustered, *shape), uses, updates, all_distinct=True)


def _clustered(size, features):
    labels = torch.randint(_CLUSTERS, (size,))
    return torch.randn(size, features) + labels[:, None], labels
