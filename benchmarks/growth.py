"""How time and memory grow with the data, for every metric in the tests' table."""

import argparse
import gc
import importlib
import pkgutil
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch
from markdown_tables import print_head, print_row

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from instep.metrics.statistics import Samples

import catalogue

# The buffer of held updates fills and empties, so memory is its peak over the longest such cycle.
CYCLE = 256


def held_by(metric):
    """Every object that the metric keeps alive."""
    seen, waiting = {}, [metric]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type | types.ModuleType | types.FunctionType):
            seen[id(item)] = item
            waiting += gc.get_referents(item)
    return seen.values()


def size_of(item):
    if isinstance(item, torch.Tensor):
        return sys.getsizeof(item) + item.untyped_storage().nbytes()
    return item.nbytes if isinstance(item, np.ndarray) else sys.getsizeof(item)


def keeps_samples(metric):
    return any(isinstance(item, tuple) and any(part is Samples for part in item) for item in held_by(metric))


def run(row, updates):
    data = row.data()
    batch = tuple(column[:2] for column in data) if isinstance(data, tuple) else data[:2]
    metric, start = row.build(), time.process_time()
    for _ in range(updates):
        metric.update(batch)
    metric.compute()
    seconds, memory = time.process_time() - start, 0
    for _ in range(CYCLE):
        metric.update(batch)
        memory = max(memory, sum(map(size_of, held_by(metric))))
    return seconds, memory, metric


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=100_000)
    parser.add_argument("--only", nargs="+", help="the names of some metrics")
    options = parser.parse_args()
    many = options.updates
    torch.set_num_threads(1)
    modules = (
        importlib.import_module(f"catalogue.{each.name}") for each in pkgutil.iter_modules(catalogue.__path__)
    )
    rows = {row.name: row for module in modules for row in reversed(module.ROWS) if row.splits}

    print(f"From {many // 10:,} to {many:,} updates:")
    print_head("Metric", "Time", "Memory", "Keeps samples")
    growing = []
    for name in options.only or sorted(rows):
        row = rows[name]
        (short_time, short_memory, _), (long_time, long_memory, metric) = run(row, many // 10), run(row, many)
        memory, samples = long_memory / short_memory, keeps_samples(metric)
        print_row(name, f"x {long_time / short_time:.1f}", f"x {memory:.2f}", "yes" if samples else "")
        if memory > (10.1 if samples else 1.01):
            growing.append(name)
    if growing:
        sys.exit(f"Memory grows too fast: {', '.join(growing)}")


if __name__ == "__main__":
    main()
