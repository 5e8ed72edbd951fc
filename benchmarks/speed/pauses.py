"""The pauses that the ratios leave out: Numba's start, and the result of a very wide average."""

import os
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from markdown_tables import print_head, print_row
from processes import in_a_new_process
from report import figure
from table import row_named
from timing import prepare_process

from instep.metrics import Average

ROWS = [
    "MeanSquaredError, 16 x 65,536",
    "R2Score, 65,536",
    "CosineSimilarity, 256 x 768",
    "KLDivergence, 256 x 1,000",
    "TopKCategoricalAccuracy, top 5, 256 x 1,000",
    "Recall, binary masks, 8 x 512 x 512",
]


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def first_two_results(title, cache):
    os.environ["NUMBA_CACHE_DIR"] = cache
    row = row_named(title)
    ours, batch = row.uses[0], row.batch()

    def update_and_compute():
        ours.update(batch)
        ours.compute()

    return seconds(update_and_compute), seconds(update_and_compute)


def compute_of_mean_image():
    average = Average()
    for _ in range(4):
        average.update(torch.rand(8, 3, 224, 224))
    return seconds(average.compute)


def main():
    prepare_process()
    print("One update and `compute` in a new process, by the clock:")
    print_head("Work", "First start, on an empty cache, s", "Later start, s", "Once running, s")
    for title in ROWS:
        with tempfile.TemporaryDirectory() as cache:
            first, _ = in_a_new_process(first_two_results, title, cache)
            later, running = in_a_new_process(first_two_results, title, cache)
        print_row(title, *(f"{each:.3f}" for each in (first, later, running)))
    taken = figure(in_a_new_process(compute_of_mean_image))
    print(f"\n`compute` of an `Average` of 3 x 224 x 224 images takes {taken} s.")


if __name__ == "__main__":
    main()
