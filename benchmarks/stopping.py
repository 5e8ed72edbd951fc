"""What TimeLimit and Preemption add to a step, and how soon they stop a run.

    python benchmarks/stopping.py

The step is a fixed amount of arithmetic and an all-reduce, which ties the ranks together as gradient
averaging does. Runs with and without the handlers take turns.
"""

import argparse
import logging
import os
import random
import signal
import statistics
import threading
import time

import torch
import torch.distributed as dist
from ignite.engine import Engine

from instep.distributed import launch, world
from instep.handlers import Preemption, TimeLimit

MATRIX_SIZE = 128


def make_step(seconds):
    matrix, gradient = torch.rand(MATRIX_SIZE, MATRIX_SIZE), torch.zeros(1000)

    def multiply(times):
        start = time.perf_counter()
        for _ in range(times):
            matrix @ matrix
        return time.perf_counter() - start

    times = world().broadcast(round(200 * seconds / min(multiply(200) for _ in range(10))))

    def step(engine, batch):
        multiply(times)
        dist.all_reduce(gradient)

    return step


def engine_with(step, *handlers):
    engine = Engine(step)
    for handler in handlers:
        handler.attach(engine)
    return engine


def seconds_per_step(step, handlers, steps):
    """In all, and outside the step itself. The second leaves out the step's own noise."""
    inside = []

    def timed_step(engine, batch):
        start = time.perf_counter()
        step(engine, batch)
        inside.append(time.perf_counter() - start)

    engine = engine_with(timed_step, *handlers)
    world().barrier()
    start = time.perf_counter()
    assert engine.run(range(steps)).iteration == steps
    total = time.perf_counter() - start
    return total / steps, (total - sum(inside)) / steps


def overhead(step, steps, rounds):
    """Pairs of times for a step: bare, and with both handlers."""
    pairs = []
    for index in range(rounds):
        runs = {"bare": [], "watched": [TimeLimit(), Preemption()]}
        times = {name: seconds_per_step(step, runs[name], steps) for name in sorted(runs, reverse=index % 2)}
        pairs.append((times["bare"], times["watched"]))
    return pairs


def reaction(step, handler, delay):
    """Seconds from the cause, which arises on the last rank, until the run has ended on all."""
    is_last = world().rank == world().size - 1
    world().barrier()
    limit = delay if is_last and handler == "TimeLimit" else 1e6
    engine = engine_with(step, TimeLimit(limit), Preemption())
    cause_at = time.time() + delay
    if is_last and handler == "Preemption":
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGTERM)).start()
    assert engine.run(range(10**6)).stop_reason.handler == handler
    return max(world().all_gather(time.time())) - world().all_gather(cause_at)[-1]


def measure(options):
    logging.getLogger("instep").setLevel(logging.ERROR)
    step, delays = make_step(options.step_ms / 1000), random.Random(0)
    reactions = {
        handler: [reaction(step, handler, delays.uniform(1, 2)) for _ in range(options.stops)]
        for handler in ("TimeLimit", "Preemption")
    }
    return overhead(step, options.steps, options.rounds), reactions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--step-ms", type=float, default=10)
    parser.add_argument("--steps", type=int, default=300, help="in each timed run")
    parser.add_argument("--rounds", type=int, default=11, help="pairs of timed runs, at least 2")
    parser.add_argument("--stops", type=int, default=6, help="for each handler's reaction time")
    options = parser.parse_args()

    pairs, reactions = launch(measure, options, backend="gloo", nprocs=options.ranks)[0]
    print(f"{options.ranks} Gloo ranks, {options.rounds} pairs of runs of {options.steps} steps")
    print(f"A bare step takes {1000 * statistics.median(bare[0] for bare, _ in pairs):.2f} ms")
    overheads = {
        "The whole run": [watched[0] / bare[0] - 1 for bare, watched in pairs],
        f"Time between steps, as a share of {options.step_ms:g} ms": [
            1000 * (watched[1] - bare[1]) / options.step_ms for bare, watched in pairs
        ],
    }
    for name, shares in overheads.items():
        low, middle, high = statistics.quantiles(shares, method="inclusive")
        print(f"{name}: median {middle:+.2%}, quartiles {low:+.2%} to {high:+.2%}")
    for handler, seconds in reactions.items():
        print(f"{handler} reacts in: median {statistics.median(seconds):.2f} s, at most {max(seconds):.2f} s")


if __name__ == "__main__":
    main()
