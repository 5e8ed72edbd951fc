"""Metrics of torchmetrics through `from_torchmetrics`, beside the same metrics by themselves."""

from functools import partial

import data
import torchmetrics.classification as tm
from libraries import like_ignite, peer
from row import LARGE, SMALL, Row, by
from torchmetrics import MeanSquaredError

from instep.metrics import from_torchmetrics


def rows(device):
    def row(build, draw, size, shape, updates, **options):
        uses = [like_ignite(from_torchmetrics(build().to(device), device=device)), peer(build(), device)]
        work = f"{type(build()).__name__}, {by(*shape)}"
        return Row("from_torchmetrics", work, size, partial(draw, *shape), uses, updates, **options)

    # Its three kinds of states: counts, a float sum and lists.
    yield row(partial(tm.MulticlassF1Score, 10), data.scores, SMALL, (32, 10), 500)
    yield row(MeanSquaredError, data.values, SMALL, (32,), 500)
    yield row(tm.BinaryAUROC, data.probabilities, SMALL, (32,), 500, all_distinct=True)
    yield row(partial(tm.MulticlassF1Score, 1000), data.scores, LARGE, (4096, 1000), 20)
    yield row(MeanSquaredError, data.values, LARGE, (16, 65536), 20)
    yield row(partial(tm.MulticlassAUROC, 10), data.scores, LARGE, (4096, 10), 20, all_distinct=True)
