"""Losses, means, and the metrics that take a function."""

import time
from dataclasses import replace
from functools import partial

import data
import ignite.metrics
import torch
import torcheval.metrics as te
import torchmetrics as tm
from libraries import both, computing_each_step, like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by
from torch.nn.functional import cross_entropy, l1_loss

import instep.metrics


def rows(device):
    yield _running_loss(device, "a loss")
    yield _running_loss(device, "a loss, on 2 ranks, by the clock", updates=200, ranks=2, floor=0.8)
    yield _running_accuracy(device, 256, 1000)
    yield _average_of_numbers(device)
    yield Row(
        "Average", by(256, 768), LARGE, partial(_positive, 256, 768), namesakes("Average", device), 50, 0.3
    )
    yield _frequency(device, SMALL, "a number", lambda: int(torch.randint(64, 128, ())))
    yield _frequency(device, LARGE, "a tensor that counts tokens", lambda: torch.randint(65536, 131072, ()))

    for size, shape, updates in (SMALL, (64, 10), 500), (LARGE, (256, 1000), 50):
        losses = namesakes("Loss", device, loss_fn=cross_entropy)
        yield Row("Loss", f"cross-entropy, {by(*shape)}", size, partial(data.scores, *shape), losses, updates)
    for size, shape, updates in (SMALL, (64, 10), 500), (LARGE, (256, 768), 20):
        draw = partial(_positive, *shape)
        yield Row("GeometricAverage", by(*shape), size, draw, namesakes("GeometricAverage", device), updates)
        sums = both(lambda m: m.VariableAccumulation(_add_rows, device=device), result=lambda pair: pair[0])
        yield Row("VariableAccumulation", by(*shape), size, draw, sums, updates)
    for size, batch, updates in (SMALL, 64, 500), (LARGE, 65536, 20):
        uses = namesakes("EpochMetric", device, compute_fn=_mean_error, check_compute_fn=False)
        yield Row(
            "EpochMetric", f"{batch:,}", size, partial(data.values, batch), uses, updates, all_distinct=True
        )


def _positive(*shape):
    return 0.5 + torch.rand(shape)


def _add_rows(total, rows):
    return total + rows.sum(0)


def _mean_error(y_pred, y):
    return l1_loss(y_pred, y).item()


def _running_loss(device, work, **options):
    uses = namesakes("RunningAverage", device, output_transform=lambda loss: loss)
    note = "each update is followed by `compute`."
    return Row(
        "RunningAverage", work, SMALL, _positive, list(map(computing_each_step, uses)), note=note, **options
    )


def _running_accuracy(device, *shape):
    def use_of(package):
        average = package.RunningAverage(package.Accuracy(device=device))

        def update(output):
            average.src.update(output)
            average.update(None)

        return computing_each_step(replace(like_ignite(average), update=update))

    uses = [use_of(instep.metrics), use_of(ignite.metrics)]
    return Row("RunningAverage", f"an accuracy, {by(*shape)}", LARGE, partial(data.scores, *shape), uses, 50)


def _average_of_numbers(device):
    def alone(number):
        return (number,)

    uses = [
        *namesakes("Average", device),
        peer(tm.MeanMetric(nan_strategy="disable"), device, arguments=alone),
        peer(te.Mean(), device, convert=lambda number: [torch.tensor(number)], arguments=alone),
    ]
    return Row("Average", "numbers", SMALL, lambda: _positive().item(), uses, updates=1000)


def _frequency(device, size, work, draw):
    unlike = "it measures time."
    last = time.perf_counter()

    def with_the_time_since(items):
        nonlocal last
        before, last = last, time.perf_counter()
        return items, last - before

    uses = [
        *both(lambda package: package.Frequency(device=device), unlike=unlike),
        peer(te.Throughput(), device, with_the_time_since, arguments=lambda items: (items,), unlike=unlike),
    ]
    return Row("Frequency", work, size, draw, uses, updates=1000)
