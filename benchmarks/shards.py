"""What a sharded train_loader adds to a step, so that all ranks end a pass together.

    python benchmarks/shards.py

The step is that of stopping.py. Runs on the same stream take turns: through a plain DataLoader, through a
train_loader on each rank alone, which makes no check, and through one on all ranks.
"""

import argparse
import statistics
import time

from stopping import make_step
from torch.utils.data import DataLoader, IterableDataset

from instep.distributed import launch, local, train_loader, world

BATCH_SIZE = 8


class Shard(IterableDataset):
    def __init__(self, samples):
        self.values = range(world().rank * samples, (world().rank + 1) * samples)

    def __iter__(self):
        return iter(self.values)


def seconds_between_steps(step, loader):
    """For each step. It includes any wait for the other ranks."""
    inside = steps = 0
    world().barrier()
    start = time.perf_counter()
    for batch in loader:
        began = time.perf_counter()
        step(None, batch)
        inside, steps = inside + time.perf_counter() - began, steps + 1
    return (time.perf_counter() - start - inside) / steps


def measure(options):
    step, shard = make_step(options.step_ms / 1000), Shard(BATCH_SIZE * options.steps)
    loaders = {
        "plain": DataLoader(shard, BATCH_SIZE),
        "alone": train_loader(shard, BATCH_SIZE, sharded=True, group=local()),
        "together": train_loader(shard, BATCH_SIZE * world().size, sharded=True),
    }
    return [
        {name: seconds_between_steps(step, loaders[name]) for name in sorted(loaders, reverse=index % 2)}
        for index in range(options.rounds)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--steps", type=int, default=300, help="in each timed run")
    parser.add_argument("--rounds", type=int, default=9, help="at least 2")
    options = parser.parse_args()

    rounds = launch(measure, options, backend="gloo", nprocs=options.ranks)[0]
    print(f"{options.ranks} Gloo ranks, {options.rounds} rounds of {options.steps} steps")
    print(f"Added time between steps, as a share of {options.step_ms:g} ms:")
    for title, baseline in {"The check": "alone", "The whole loader, over a DataLoader": "plain"}.items():
        shares = [1000 * (each["together"] - each[baseline]) / options.step_ms for each in rounds]
        low, middle, high = statistics.quantiles(shares, method="inclusive")
        print(f"{title}: median {middle:+.2%}, quartiles {low:+.2%} to {high:+.2%}")


if __name__ == "__main__":
    main()
