"""One value for each sample."""

from functools import partial

import data
import torcheval.metrics as te
import torchmetrics.regression as tm
from libraries import namesakes, peer
from row import LARGE, SMALL, Row

# Each metric, with its like in torchmetrics and torcheval.
_SUMS = {
    "MeanAbsoluteError": [tm.MeanAbsoluteError],
    "MeanSquaredError": [tm.MeanSquaredError, te.MeanSquaredError],
    "RootMeanSquaredError": [partial(tm.MeanSquaredError, squared=False)],
    "regression.CanberraMetric": [],
    "regression.FractionalAbsoluteError": [tm.SymmetricMeanAbsolutePercentageError],
    "regression.FractionalBias": [],
    "regression.GeometricMeanAbsoluteError": [],
    "regression.ManhattanDistance": [partial(tm.MinkowskiDistance, p=1)],
    "regression.MaximumAbsoluteError": [],
    "regression.MeanAbsoluteRelativeError": [tm.MeanAbsolutePercentageError],
    "regression.MeanError": [],
    "regression.MeanNormalizedBias": [],
    "regression.PearsonCorrelation": [tm.PearsonCorrCoef],
    "regression.R2Score": [tm.R2Score, te.R2Score],
    "regression.WaveHedgesDistance": [],
}


def rows(device):
    for path, peers in _SUMS.items():
        name = path.rpartition(".")[2]
        for size, batch, updates in (SMALL, 64, 500), (LARGE, 65536, 40):
            floor = 0.3 if (name, size) == ("R2Score", LARGE) else 0
            uses = _uses(device, path, peers)
            yield Row(name, f"{batch:,}", size, partial(data.values, batch), uses, updates, floor)

    for size, batch, updates in (SMALL, 64, 500), (LARGE, 1000, 200):
        row = partial(_keeping_samples, device, size, batch)
        floor = 1 if size == LARGE else 0
        yield row("GeometricMeanRelativeAbsoluteError", updates)
        yield row("MedianAbsoluteError", updates, floor=floor)
        yield row("MedianAbsolutePercentageError", updates)
        yield row("MedianRelativeAbsoluteError", updates)
        yield row("SpearmanRankCorrelation", updates, [tm.SpearmanCorrCoef], floor=floor)
    yield _keeping_samples(device, SMALL, 64, "KendallRankCorrelation", 100, [tm.KendallRankCorrCoef])
    note = "torchmetrics compares all pairs, and is left out at the large size."
    yield _keeping_samples(device, LARGE, 1000, "KendallRankCorrelation", 100, floor=1, note=note)


def _keeping_samples(device, size, batch, name, updates, peers=(), **options):
    work, uses = (
        f"{batch * updates:,} values in batches of {batch:,}",
        _uses(device, f"regression.{name}", peers),
    )
    return Row(name, work, size, partial(data.values, batch), uses, updates, all_distinct=True, **options)


def _uses(device, path, peers):
    return [*namesakes(path, device), *(peer(build(), device) for build in peers)]
