"""What the watchdog costs: of a 10 ms step on 2 Gloo ranks, and in board traffic on 1,024 thread ranks."""

import io
import threading
import time
import warnings
from collections import Counter
from contextlib import redirect_stderr

import torch
from ignite.engine import Engine
from markdown_tables import print_head, print_row

from instep.distributed import launch, parallelize, world
from instep.distributed.discovery import channel_of
from instep.distributed.exchange.watchdog import thread as watchdog

STEP_SECONDS, STEPS = 0.01, 3000
SIZES = (16, 128, 1024)
STUCK_SECONDS = 40


def cpu_seconds_of_own_threads():
    threads = [each for each in threading.enumerate() if each.name.startswith("instep-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in threads)


def cost_of_a_step():
    """All CPU time of its threads counts, as if it held the GIL throughout. So does its hook on the step."""
    model = torch.nn.Linear(8, 1)
    model, optimizer = parallelize(model, torch.optim.SGD(model.parameters(), lr=0.0))
    in_hook = []

    def step(engine, batch):
        end = time.perf_counter() + STEP_SECONDS
        model(torch.ones(8)).backward()
        optimizer.step()
        start = time.thread_time()
        watchdog._count_step()
        in_hook.append(time.thread_time() - start)
        time.sleep(max(end - time.perf_counter(), 0))

    before = cpu_seconds_of_own_threads()
    Engine(step).run(range(STEPS))
    return (cpu_seconds_of_own_threads() - before) / STEPS, sum(in_hook) / STEPS


class CountingBoard:
    def __init__(self, board):
        self.board, self.traffic = board, Counter()

    def __getattr__(self, name):
        def call(*arguments):
            result = getattr(self.board, name)(*arguments)
            self.traffic.update(calls=1, bytes=len(repr(arguments)) + len(repr(result)))
            self.traffic["is_reader"] |= name == "read" and arguments[0].startswith("notes.")
            return result

        return call


def traffic_with_one_rank_stuck(seconds):
    channel = channel_of(None)
    world().barrier()
    board = channel.backend.board = channel.start_watchdog()._inquiries._board = CountingBoard(
        channel.backend.board
    )
    time.sleep(seconds if world().rank == 1 else 0)
    world().barrier()
    return board.traffic.copy(), board.board


def measure_traffic(size, seconds):
    """Returns the most of any rank but the reader, the reader's, the report, and the keys that are left."""
    with redirect_stderr(io.StringIO()) as printed, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        by_rank, boards = zip(
            *launch(traffic_with_one_rank_stuck, seconds, backend="threads", nprocs=size), strict=True
        )
        time.sleep(1)
    most = [
        {
            unit: max(each[unit] for each in by_rank if each["is_reader"] == reads)
            for unit in ("calls", "bytes")
        }
        for reads in (False, True)
    ]
    return *most, printed.getvalue(), list(boards[0].entries)


def main():
    threads, hook = map(max, zip(*launch(cost_of_a_step, backend="gloo", nprocs=2), strict=True))
    share = (threads + hook) / STEP_SECONDS
    print(f"For each step: {1e6 * threads:.1f} us in threads, {1e6 * hook:.1f} us in the hook: {share:.2%}")
    print_head("Ranks", "Calls, others", "Bytes, others", "Calls, reader", "Bytes, reader", "Keys left")
    for size in SIZES:
        others, reader, report, keys = measure_traffic(size, STUCK_SECONDS)
        assert "The job is held up by rank 1. " in report
        cells = [size, others["calls"], others["bytes"], reader["calls"], reader["bytes"], len(keys)]
        print_row(*(f"{cell:,}" for cell in cells))


if __name__ == "__main__":
    main()
