"""instep beside ignite, torchmetrics and torcheval, on the same data in one run."""

import argparse
import warnings
from functools import partial
from statistics import median, quantiles

import suites
import torch
from timing import time_computes, time_epochs

from instep.distributed import launch


def scores(batches, size, classes, *extent):
    for _ in range(batches):
        labels = torch.randint(classes, (size, *extent))
        yield (
            torch.randn(size, classes, *extent).scatter_add(
                1, labels[:, None], 2 * torch.ones(size, 1, *extent)
            ),
            labels,
        )


def values(batches, *shape):
    for _ in range(batches):
        targets = 2 + torch.rand(shape)
        yield targets + 0.3 * torch.rand(shape), targets


def binary(batches, size):
    for _ in range(batches):
        labels = torch.randint(2, (size,))
        yield torch.sigmoid(torch.randn(size) + labels), labels


def five(classes, grouped):
    return partial(suites.five, classes=classes, grouped=grouped)


# The work, the target for the fastest peer's time over instep's, the metrics, and an epoch of batches.
ROWS = [
    ("Accuracy, 64 x 10", 1.5, suites.accuracy, scores(1000, 64, 10)),
    ("FractionalBias, 64", 2, suites.fractional_bias, values(1000, 64)),
    ("Five in a group, 64 x 10", 8, five(10, True), scores(1000, 64, 10)),
    ("Five in a group, 256 x 1000", 8, five(1000, True), scores(100, 256, 1000)),
    ("Five one by one, 64 x 10", 2, five(10, False), scores(1000, 64, 10)),
    ("Five one by one, 256 x 1000", 2, five(1000, False), scores(100, 256, 1000)),
    ("Six regression metrics in a group, 64", 5, suites.regression, values(1000, 64)),
    ("compute of the five on 2 ranks", 8, None, scores(100, 64, 10)),
    ("ROC AUC of 1,000,000 scores", 1, suites.roc_auc, binary(1000, 1000)),
    (
        "Confusion matrix, 8 x 21 x 512 x 512",
        1,
        partial(suites.masks, classes=21),
        scores(3, 8, 21, 512, 512),
    ),
    ("MSE, 16 x 65,536", 0.25, partial(suites.wide_mse, elements=65536), values(50, 16, 65536)),
]


def report(work, target, times):
    ours = times.pop("instep")
    fastest = min(times, key=lambda name: median(times[name]))
    low, middle, high = quantiles(
        [theirs / own for theirs, own in zip(times[fastest], ours, strict=True)], n=4
    )
    peers = ", ".join(f"{name} {milliseconds(each)}" for name, each in times.items())
    ratio = f"{middle:.2f} ({low:.2f} to {high:.2f})"
    verdict = f"{target}, {'met' if middle >= target else 'MISSED'}"
    print(f"| {work} | {milliseconds(ours)} | {peers} | {ratio} | {verdict} |", flush=True)


def milliseconds(times):
    return f"{float(f'{1e3 * median(times):.3g}'):g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="run only the rows whose name has this text")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    warnings.simplefilter("ignore")

    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads\n")
    print("| Work | instep, ms | Peers, ms | Fastest peer / instep (quartiles) | Target |")
    print("|---|---|---|---|---|")
    for work, target, build, batches in (row for row in ROWS if options.only in row[0]):
        torch.manual_seed(0)
        if build is None:
            times = launch(time_computes, list(batches), options.rounds, backend="gloo", nprocs=2)[0]
        else:
            on_device = [tuple(tensor.to(options.device) for tensor in batch) for batch in batches]
            times = time_epochs(build(options.device), on_device, options.rounds)
        report(work, target, times)


if __name__ == "__main__":
    main()
