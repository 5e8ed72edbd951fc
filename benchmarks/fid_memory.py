"""Each rank's peak memory for FID of 50,000 generated and as many real samples. It needs Linux."""

import argparse
import sys
import time

import torch
from markdown_tables import print_head, print_row
from peak_memory import peak_mib

from instep.distributed import launch, world
from instep.metrics import FID

SAMPLES, FEATURES, BATCH_SIZE = 50_000, 2048, 100
MOST_GB = 2


def peak_gb():
    """Of the whole process, torch included."""
    return peak_mib() * 2**20 / 1e9


def batch(index):
    """Like pooled activations: none is negative, and some samples are several times as large as others."""
    generator = torch.Generator().manual_seed(index)
    features = torch.randn(2, BATCH_SIZE, FEATURES, generator=generator).relu_()
    generated, real = features * torch.randn(2, BATCH_SIZE, 1, generator=generator).mul_(0.5).exp_()
    return generated * 1.1, real


def measure():
    metric, at_start, start = FID(FEATURES), peak_gb(), time.process_time()
    for index in range(world().rank, SAMPLES // BATCH_SIZE, world().size):
        metric.update(batch(index))
    after_updates, updated = peak_gb(), time.process_time()
    result = metric.compute()
    after_compute, computed = peak_gb(), time.process_time()
    metric.state_dict()
    peaks = at_start, after_updates, after_compute, peak_gb()
    return result, peaks, (updated - start, computed - updated)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1, 2], help="numbers of Gloo ranks")
    moments = "At the start", "After updates", "After compute", "After saving"
    print_head("Ranks", *moments, "Updates", "Compute", "FID")
    results, highest = set(), 0
    for size in parser.parse_args().sizes:
        values, peaks, seconds = zip(*launch(measure, backend="gloo", nprocs=size), strict=True)
        cells = [f"{max(each):.2f} GB" for each in zip(*peaks, strict=True)]
        cells += [f"{max(each):.0f} s" for each in zip(*seconds, strict=True)]
        print_row(size, *cells, values[0])
        results, highest = results | set(values), max(highest, *map(max, peaks))
    if len(results) > 1:
        sys.exit(f"The results differ: {results}")
    if highest >= MOST_GB:
        sys.exit(f"A rank took {highest:.2f} GB, and may take {MOST_GB}")


if __name__ == "__main__":
    main()
