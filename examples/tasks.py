"""Two small tasks on data sets that ship with scikit-learn.

`Loss` gets a loss for each sample, which it adds exactly. A batch's mean would already be rounded.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.utils.data import TensorDataset

from instep.metrics import Accuracy, Loss
from instep.metrics.regression import FractionalBias


class Task(NamedTuple):
    model: nn.Module
    loss: Callable
    metrics: dict
    training: TensorDataset
    validation: TensorDataset


def digits():
    images, labels = load_digits(return_X_y=True)
    metrics = {"accuracy": Accuracy(), "loss": Loss(nn.CrossEntropyLoss(reduction="none"))}
    return Task(_network(64, 10), nn.CrossEntropyLoss(), metrics, *_split(images / 16, torch.tensor(labels)))


def diabetes():
    features, progression = load_diabetes(return_X_y=True)
    metrics = {"fractional bias": FractionalBias(), "loss": Loss(nn.MSELoss(reduction="none"))}
    targets = torch.tensor(progression / 100, dtype=torch.float32)[:, None]
    return Task(_network(10, 1), nn.MSELoss(), metrics, *_split(features * 20, targets))


TASKS = {"digits": digits, "diabetes": diabetes}


def _network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, outputs))


def _split(features, targets):
    features = torch.tensor(features, dtype=torch.float32)
    held_out = torch.arange(len(targets)) % 4 == 0
    return [TensorDataset(features[rows], targets[rows]) for rows in (~held_out, held_out)]
