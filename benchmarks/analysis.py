"""The cost of slices, intervals, weights and a file of predictions.

python benchmarks/analysis.py
"""

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from markdown_tables import print_head, print_row
from peak_memory import PeakMemory
from scipy import stats

from instep.distributed import eval_loader, launch
from instep.handlers import Predictions
from instep.metrics import Accuracy, Bootstrap, BySlice, ConfusionMatrix, MeanAbsoluteError, Weighted

ROUNDS = 5
MILLION = 10**6


def computed(metric, batches):
    for batch in batches:
        metric.update(batch)
    return metric.compute()


def in_batches(size, *columns):
    return [
        tuple(each[start : start + size] for each in columns) for start in range(0, len(columns[0]), size)
    ]


def in_turns(*functions):
    """The median milliseconds of each. They take turns, so that a change in load hits all alike."""

    def milliseconds(function):
        start = time.perf_counter()
        function()
        return (time.perf_counter() - start) * 1000

    rounds = [list(map(milliseconds, functions)) for _ in range(ROUNDS)]
    return list(map(median, zip(*rounds, strict=True)))


def slices(batch_size, as_text):
    scores, y, sites = (
        torch.randn(MILLION, 10),
        torch.randint(10, (MILLION,)),
        torch.randint(1000, (MILLION,)),
    )
    keys = [[f"site {key}" for key in each.tolist()] if as_text else each for each in (sites * 0, sites)]
    pairs, (one, many) = (
        in_batches(batch_size, scores, y),
        (in_batches(batch_size, scores, y, k) for k in keys),
    )
    plain, of_one, of_many = in_turns(
        lambda: computed(Accuracy(), pairs),
        lambda: computed(BySlice(Accuracy(), 2), one),
        lambda: computed(BySlice(Accuracy(), 2), many),
    )
    times = map(round, (plain, of_one, of_many))
    print_row(f"{batch_size:,}", "strings" if as_text else "ints", *times, f"{of_many / of_one:.1f}")


def intervals(make, y_pred, y, terms):
    batches = in_batches(256, y_pred, y)

    def scipys():
        options = {"n_resamples": 1000, "method": "percentile", "batch": 20, "rng": 0}
        return stats.bootstrap([terms.double().numpy()], np.mean, **options)

    ours, theirs = computed(Bootstrap(make()), batches), scipys()
    assert abs(ours.low - theirs.confidence_interval.low) < theirs.standard_error / 2
    ours, theirs = in_turns(lambda: computed(Bootstrap(make()), batches), scipys)
    print_row(f"`{make.__name__}`", round(ours), round(theirs), f"{theirs / ours:.1f}")


def weighted_matrix(steps):
    """Each step hits a thousand cells that no other does."""
    scores, targets = torch.eye(1000), torch.arange(1000)
    batches = [(scores, (targets + step) % 1000, torch.rand(1000).double() / 3) for step in range(steps)]
    memory = PeakMemory()
    computed(Weighted(ConfusionMatrix(1000), 2), batches)
    return memory.rise_mib()


def predictions(path, rows):
    handler, memory = Predictions({"name": 0, "label": 1, "scores": 2}, path), PeakMemory()
    for indices in eval_loader(range(rows), 1000, collate_fn=list):
        handler.update(([f"case {i}" for i in indices], torch.tensor(indices) % 10, torch.rand(1000, 10)))
    start = time.perf_counter()
    handler.compute()
    return memory.rise_mib(), time.perf_counter() - start


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_head("Batch", "Keys", "Not wrapped, ms", "1 slice, ms", "1,000 slices, ms", "1,000 slices / 1")
    for batch_size, as_text in [(256, False), (256, True), (10_000, False)]:
        slices(batch_size, as_text)

    print_head("Metric", "`Bootstrap`, ms", "SciPy, ms", "SciPy / instep")
    scores, y, values = torch.randn(50_000, 10), torch.randint(10, (50_000,)), torch.randn(2, 50_000)
    intervals(Accuracy, scores, y, scores.argmax(1) == y)
    intervals(MeanAbsoluteError, *values, (values[0] - values[1]).abs())

    print_head("Cells of the weighted matrix that are hit", "Rise in peak memory, MiB")
    for steps in (50, 1000):
        print_row(f"{steps * 1000:,}", round(launch(weighted_matrix, steps, backend="gloo", nprocs=1)[0]))

    print_head("File", "Rows", "Rise in rank 0's peak memory, MiB", "`compute`, s")
    for ending, rows in [
        ("csv", MILLION),
        ("jsonl", MILLION),
        ("parquet", MILLION),
        ("parquet", 4 * MILLION),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"rows.{ending}")
            rise, seconds = launch(predictions, path, rows, backend="gloo", nprocs=2)[0]
            size = path.stat().st_size / 2**20
            print_row(f"`.{ending}`, {size:.0f} MiB", f"{rows:,}", round(rise), f"{seconds:.1f}")


if __name__ == "__main__":
    main()
