import numpy as np
import torch
from sklearn import metrics as sk
from torch.nn import functional

from catalogue import Row, exact_mean, seeded


def multiclass():
    return torch.randn(41, 4, generator=seeded(1)), torch.randint(4, (41,), generator=seeded(2))


def binary(*shape):
    return lambda: tuple(torch.randint(2, (41, *shape), generator=seeded(seed)) for seed in (3, 4))


def positive(*shape):
    return lambda: tuple(torch.rand(41, *shape, generator=seeded(seed)) * 5 + 0.5 for seed in (5, 6))


def accuracy_without_class_0(scores, y):
    return sk.accuracy_score(y[y != 0], scores.argmax(1)[y != 0])


def per_sample_l1(y_pred, y):
    if y.device.type == "xla":
        y_pred, y = y_pred.cpu(), y.cpu()
    return functional.l1_loss(y_pred.double(), y.double(), reduction="none")


ROWS = [
    Row(
        "Accuracy",
        "multiclass",
        lambda m: m.Accuracy(),
        multiclass,
        lambda p, y: sk.accuracy_score(y, p.argmax(1)),
    ),
    Row("Accuracy", "binary", lambda m: m.Accuracy(), binary(), sk.accuracy_score),
    Row("Accuracy", "multilabel", lambda m: m.Accuracy(is_multilabel=True), binary(2), sk.accuracy_score),
    Row(
        "Accuracy",
        "ignore_index",
        lambda m: m.Accuracy(ignore_index=0),
        multiclass,
        accuracy_without_class_0,
        like_ignite=False,
    ),
    Row(
        "FractionalBias",
        "",
        lambda m: m.regression.FractionalBias(),
        positive(),
        lambda p, y: exact_mean(2 * (y - p) / (y + p)),
    ),
    Row(
        "MeanAbsoluteError",
        "rows",
        lambda m: m.MeanAbsoluteError(),
        positive(3),
        lambda p, y: 3 * sk.mean_absolute_error(y, p),
    ),
    Row(
        "MeanAbsoluteError",
        "elements",
        lambda m: m.MeanAbsoluteError(divide_by="elements"),
        positive(3),
        sk.mean_absolute_error,
        like_ignite=False,
        splits=False,
    ),
    Row(
        "MeanSquaredError",
        "rows",
        lambda m: m.MeanSquaredError(),
        positive(3),
        lambda p, y: 3 * sk.mean_squared_error(y, p),
    ),
    Row(
        "MeanSquaredError",
        "elements",
        lambda m: m.MeanSquaredError(divide_by="elements"),
        positive(3),
        sk.mean_squared_error,
        like_ignite=False,
        splits=False,
    ),
    Row(
        "Loss",
        "per-sample",
        lambda m: m.Loss(per_sample_l1),
        positive(3),
        sk.mean_absolute_error,
        like_ignite=False,
    ),
    Row(
        "Loss",
        "mean",
        lambda m: m.Loss(lambda p, y: per_sample_l1(p, y).mean()),
        positive(3),
        sk.mean_absolute_error,
        splits=False,
    ),
    Row(
        "MetricGroup",
        "",
        lambda m: m.MetricGroup({"mae": m.MeanAbsoluteError(), "mse": m.MeanSquaredError()}),
        positive(),
        lambda p, y: {"mae": sk.mean_absolute_error(y, p), "mse": sk.mean_squared_error(y, p)},
    ),
    Row(
        "MetricsLambda",
        "",
        lambda m: 1 + m.MeanSquaredError() ** 0.5 / m.MeanAbsoluteError(),
        positive(),
        lambda p, y: 1 + np.sqrt(sk.mean_squared_error(y, p)) / sk.mean_absolute_error(y, p),
    ),
]
