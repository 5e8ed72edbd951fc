"""Metrics that sort scores."""

from functools import partial

import data
import torch
import torcheval.metrics as te
import torchmetrics.classification as tm
from libraries import NO_CHECKS, both, peer
from row import LARGE, SMALL, Row


def rows(device):
    for size, batch, updates in (SMALL, 64, 500), (LARGE, 1000, 200):
        row = partial(_row, device, size, batch)
        yield row("ROC_AUC", 1000 if size == LARGE else updates, tm.BinaryAUROC, te.BinaryAUROC)
        yield row("AveragePrecision", updates, tm.BinaryAveragePrecision, te.BinaryAUPRC)
        yield row("RocCurve", updates, tm.BinaryROC, result=_area)
        yield row(
            "PrecisionRecallCurve",
            updates,
            tm.BinaryPrecisionRecallCurve,
            te.BinaryPrecisionRecallCurve,
            result=_area,
        )


def _row(device, size, batch, name, updates, torchmetrics, torcheval=None, **options):
    uses = [
        *both(lambda package: getattr(package, name)(device=device), **options),
        peer(torchmetrics(**NO_CHECKS), device, **options),
        *([peer(torcheval(), device, **options)] if torcheval else []),
    ]
    work = f"{batch * updates:,} scores in batches of {batch:,}"
    return Row(name, work, size, partial(data.probabilities, batch), uses, updates, all_distinct=True)


def _area(curve):
    """Some libraries leave out the points that lie on a straight line."""
    x, y = (torch.tensor(axis.tolist(), dtype=torch.float64) for axis in curve[:2])
    return torch.trapezoid(y, x)
