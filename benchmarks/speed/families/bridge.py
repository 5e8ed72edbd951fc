"""Metrics of torchmetrics through `from_torchmetrics`, beside the same metrics by themselves."""

import data
import torchmetrics.classification as tm
from libraries import like_ignite, peer
from row import LARGE, SMALL, Row, by

from instep.metrics import from_torchmetrics


def rows(device):
    def row(build, work, size, shape, updates, **options):
        def batch():
            return data.scores(*shape)

        uses = [like_ignite(from_torchmetrics(build().to(device), device=device)), peer(build(), device)]
        return Row("from_torchmetrics", f"{work}, {by(*shape)}", size, batch, uses, updates, **options)

    yield row(lambda: tm.MulticlassF1Score(10), "MulticlassF1Score", SMALL, (32, 10), 500)
    yield row(lambda: tm.MulticlassF1Score(1000), "MulticlassF1Score", LARGE, (4096, 1000), 20)
    yield row(lambda: tm.MulticlassAUROC(10), "MulticlassAUROC", LARGE, (4096, 10), 20, all_distinct=True)
