"""The same metrics in each library. Each function gives a dict from the library's name to its metrics."""

import ignite.metrics
import ignite.metrics.regression
import torch
import torcheval.metrics as te
import torchmetrics as tm
from libraries import Attachable, ByHand
from torcheval.metrics.toolkit import sync_and_compute

import instep.metrics

QUICK = {"validate_args": False}


def _suite(device, ignite_like, torchmetrics=None, torcheval=None, grouped=False):
    suite = {
        "instep": Attachable(instep.metrics, ignite_like(instep.metrics, "cpu"), grouped),
        "ignite": Attachable(ignite.metrics, ignite_like(ignite.metrics, device), grouped),
    }
    if torchmetrics:
        suite["torchmetrics"] = ByHand(
            {"group": tm.MetricCollection(torchmetrics)} if grouped else torchmetrics, device
        )
    if torcheval:
        synced = {"compute": sync_and_compute} if torch.distributed.is_initialized() else {}
        suite["torcheval"] = ByHand(torcheval, device, **synced)
    return suite


def accuracy(device):
    return _suite(
        device,
        lambda m, device: {"accuracy": m.Accuracy(device=device)},
        {"accuracy": tm.classification.MulticlassAccuracy(10, average="micro", **QUICK)},
        {"accuracy": te.MulticlassAccuracy()},
    )


def five(device, classes, grouped):
    return _suite(
        device,
        lambda m, device: {
            "accuracy": m.Accuracy(device=device),
            "precision": m.Precision(average=True, device=device),
            "recall": m.Recall(average=True, device=device),
            "f1": m.Fbeta(1, device=device),
            "confusion": m.ConfusionMatrix(classes, device=device),
        },
        {
            "accuracy": tm.classification.MulticlassAccuracy(classes, average="micro", **QUICK),
            "precision": tm.classification.MulticlassPrecision(classes, **QUICK),
            "recall": tm.classification.MulticlassRecall(classes, **QUICK),
            "f1": tm.classification.MulticlassF1Score(classes, **QUICK),
            "confusion": tm.classification.MulticlassConfusionMatrix(classes, **QUICK),
        },
        {
            "accuracy": te.MulticlassAccuracy(),
            "precision": te.MulticlassPrecision(num_classes=classes, average="macro"),
            "recall": te.MulticlassRecall(num_classes=classes, average="macro"),
            "f1": te.MulticlassF1Score(num_classes=classes, average="macro"),
            "confusion": te.MulticlassConfusionMatrix(classes),
        },
        grouped,
    )


def fractional_bias(device):
    """Only ignite has it."""
    return _suite(device, lambda m, device: {"bias": m.regression.FractionalBias(device=device)})


def regression(device):
    """torchmetrics lacks FractionalBias, and is timed on the other five. torcheval lacks four of the six."""
    return _suite(
        device,
        lambda m, device: {
            "bias": m.regression.FractionalBias(device=device),
            "mae": m.MeanAbsoluteError(device=device),
            "mse": m.MeanSquaredError(device=device),
            "rmse": m.RootMeanSquaredError(device=device),
            "r2": m.regression.R2Score(device=device),
            "pearson": m.regression.PearsonCorrelation(device=device),
        },
        {
            "mae": tm.MeanAbsoluteError(),
            "mse": tm.MeanSquaredError(),
            "rmse": tm.MeanSquaredError(squared=False),
            "r2": tm.R2Score(),
            "pearson": tm.PearsonCorrCoef(),
        },
        grouped=True,
    )


def roc_auc(device):
    return _suite(
        device,
        lambda m, device: {"auc": m.ROC_AUC(device=device)},
        {"auc": tm.classification.BinaryAUROC(**QUICK)},
        {"auc": te.BinaryAUROC()},
    )


def masks(device, classes):
    """torcheval takes no masks."""
    return _suite(
        device,
        lambda m, device: {"confusion": m.ConfusionMatrix(classes, device=device)},
        {"confusion": tm.classification.MulticlassConfusionMatrix(classes, **QUICK)},
    )


def wide_mse(device, elements):
    def ignite_like(m, device):
        if m is instep.metrics:
            return {"mse": m.MeanSquaredError(divide_by="elements")}
        return {"mse": m.MeanSquaredError(device=device) / elements}

    return _suite(device, ignite_like, {"mse": tm.MeanSquaredError()}, {"mse": te.MeanSquaredError()})
