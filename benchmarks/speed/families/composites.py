"""Groups, arithmetic and wrappers."""

from dataclasses import replace
from functools import partial

import data
import ignite.metrics
import torch
import torcheval.metrics as te
import torchmetrics as tm
from libraries import NO_CHECKS, both, like_ignite, one_by_one, peer
from row import LARGE, SMALL, Row, by

import instep.metrics
from instep.metrics import Accuracy, Bootstrap, BySlice, MeanSquaredError, Weighted

from .classification import peers_of_scores


def rows(device):
    for size, shape, updates in (SMALL, (64, 10), 500), (LARGE, (256, 1000), 40):
        row = partial(Row, size=size, batch=partial(data.scores, *shape), updates=updates, all_distinct=True)
        yield row("MetricGroup", f"five, {by(*shape)}", uses=_five_in_a_group(device, shape[1]), note=_FIVE)
        yield row(
            "Accuracy",
            f"and the rest of the five one by one, {by(*shape)}",
            uses=_five_apart(device, shape[1]),
        )
        yield row("MetricsLambda", f"1 - accuracy, {by(*shape)}", uses=_error_rates(device, shape[1]))
    yield Row(
        "MetricGroup", "six of regression, 64", SMALL, partial(data.values, 64), _six(device), note=_SIX
    )
    yield Row(
        "MetricGroup",
        "one `compute` of the five on 2 ranks, by the clock",
        SMALL,
        partial(data.scores, 64, 10),
        _five_in_a_group(device, 10),
        updates=15,
        ranks=2,
        only_compute=True,
    )
    for size, batch, updates in (SMALL, 64, 500), (LARGE, 65536, 10):
        yield _weighted(device, size, batch, updates)
        yield _by_slice(device, size, batch, updates)
    yield _bootstrap(device, SMALL, (64, 10), updates=20)
    yield _bootstrap(device, LARGE, (8192, 10), updates=2)


_FIVE = (
    "the five are accuracy, macro precision, recall and F1, and a confusion matrix. torcheval has no groups."
)
_SIX = "the six are FractionalBias, MAE, MSE, RMSE, R² and Pearson. torchmetrics is timed without the first."


def _five(package, device, classes):
    return {
        "accuracy": package.Accuracy(device=device),
        "precision": package.Precision(average=True, device=device),
        "recall": package.Recall(average=True, device=device),
        "f1": package.Fbeta(1, device=device),
        "matrix": package.ConfusionMatrix(classes, device=device),
    }


def _five_in_a_group(device, classes):
    peers = peers_of_scores(classes)
    return [
        *both(lambda package: package.MetricGroup(_five(package, device, classes))),
        peer(tm.MetricCollection({name: pair[0] for name, pair in peers.items()}), device),
        one_by_one({name: peer(pair[1], device) for name, pair in peers.items()}),
    ]


def _five_apart(device, classes):
    peers = peers_of_scores(classes)
    return [
        *(
            one_by_one(
                {name: like_ignite(metric) for name, metric in _five(package, device, classes).items()}
            )
            for package in (instep.metrics, ignite.metrics)
        ),
        *(one_by_one({name: peer(pair[side], device) for name, pair in peers.items()}) for side in (0, 1)),
    ]


def _six(device):
    def group(package):
        return package.MetricGroup(
            {
                "bias": package.regression.FractionalBias(device=device),
                "mae": package.MeanAbsoluteError(device=device),
                "mse": package.MeanSquaredError(device=device),
                "rmse": package.RootMeanSquaredError(device=device),
                "r2": package.regression.R2Score(device=device),
                "pearson": package.regression.PearsonCorrelation(device=device),
            }
        )

    theirs = {
        "mae": tm.MeanAbsoluteError(),
        "mse": tm.MeanSquaredError(),
        "rmse": tm.MeanSquaredError(squared=False),
        "r2": tm.R2Score(),
        "pearson": tm.PearsonCorrCoef(),
    }
    return [*both(group), peer(tm.MetricCollection(theirs), device)]


def _accuracy_of_torchmetrics(classes):
    return tm.classification.MulticlassAccuracy(classes, average="micro", **NO_CHECKS)


def _error_rates(device, classes):
    return [
        *both(lambda package: 1 - package.Accuracy(device=device)),
        peer(1 - _accuracy_of_torchmetrics(classes), device),
    ]


def _weighted(device, size, batch, updates):
    theirs = te.MeanSquaredError()
    uses = [
        like_ignite(Weighted(MeanSquaredError(device=device), 2)),
        replace(
            peer(theirs, device),
            update=lambda y_pred, y, weights: theirs.update(y_pred, y, sample_weight=weights),
        ),
    ]
    return Row(
        "Weighted", f"MSE, {batch:,}", size, lambda: (*data.values(batch), torch.rand(batch)), uses, updates
    )


def _by_slice(device, size, batch, updates, slices=4):
    def draw():
        return *data.labels(2, batch), torch.randint(slices, (batch,))

    def accuracies(rates):
        return {index: sum(rates[f"group_{index}"][::2]) for index in range(slices)}

    uses = [
        like_ignite(BySlice(Accuracy(device=device), 2)),
        peer(tm.classification.BinaryGroupStatRates(slices, **NO_CHECKS), device, result=accuracies),
    ]
    return Row("BySlice", f"binary accuracy in {slices} slices, {batch:,}", size, draw, uses, updates)


def _bootstrap(device, size, shape, updates, resamples=100):
    theirs = tm.wrappers.BootStrapper(_accuracy_of_torchmetrics(shape[1]), resamples)
    uses = [
        like_ignite(Bootstrap(Accuracy(device=device), resamples)),
        peer(theirs, device, unlike="it draws other resamples, and gives their mean."),
    ]
    work = f"{resamples} resamples of an accuracy, {by(*shape)}"
    return Row("Bootstrap", work, size, partial(data.scores, *shape), uses, updates)
