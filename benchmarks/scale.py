"""The real exchange on up to 256 thread ranks: bytes and time for each rank, projected to 4,096 ranks."""

import time
from statistics import median

import numpy as np
import torch
from markdown_tables import print_head, print_row

from instep.distributed import launch, world
from instep.distributed.discovery import channel_of
from instep.metrics import ROC_AUC, Accuracy, ConfusionMatrix

SIZES = (16, 64, 256)
PROJECTED = 4096
# The metric, and the shape of one rank's predictions.
STATES = {
    "small (Accuracy)": (Accuracy, (64, 10)),
    "large (500 x 500 confusion matrix)": (lambda: ConfusionMatrix(500), (64, 500)),
    "samples (ROC AUC, 1,000 a rank)": (ROC_AUC, (1000,)),
}


def count_received_bytes(backend, received):
    def counting(operation):
        def start(data):
            pending = operation(data)

            def wait(seconds):
                result = pending(seconds)
                received.append(0 if result is None else result.nbytes)
                return result

            return wait

        return start

    backend.gather, backend.add = counting(backend.gather), counting(backend.add)


def measure(state):
    build, shape = STATES[state]
    generator, metric, received = torch.Generator().manual_seed(world().rank), build(), []
    metric.update((torch.rand(shape, generator=generator), torch.randint(2, shape[:1], generator=generator)))
    count_received_bytes(channel_of(None).backend, received)
    # The ranks share two cores, so only a thread's own CPU time says what one rank costs.
    start = time.thread_time()
    metric.compute()
    seconds = time.thread_time() - start
    assert metric.num_samples == shape[0] * world().size
    return sum(received), seconds


def main():
    torch.set_num_threads(1)
    heads = [*(f"{size} ranks" for size in SIZES), f"{PROJECTED:,} ranks, projected"]
    print("Bytes received and CPU time of compute, for each rank. The projection is a straight line.")
    print_head("State", *heads)
    for state in STATES:
        measured = [launch(measure, state, backend="threads", nprocs=size) for size in SIZES]
        costs = [[median(column) for column in zip(*by_rank, strict=True)] for by_rank in measured]
        slope, intercept = np.polyfit(SIZES, costs, 1)
        # Where the time is flat, noise can make the line fall.
        projected = np.maximum(slope * PROJECTED + intercept, costs[-1])
        cells = [f"{size / 1e6:.3g} MB, {1e3 * seconds:,.1f} ms" for size, seconds in [*costs, projected]]
        print_row(state, *cells)


if __name__ == "__main__":
    main()
