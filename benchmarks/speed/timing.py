"""Times the libraries in turn, round after round, so that a change in the machine's load hits all alike."""

import gc
import time
import warnings
from statistics import median

import torch
from agreement import check_agreement
from table import row_named

from instep.distributed import launch, world

# A peer that takes this many times as long as another, and this many seconds, sits out the later rounds.
_FAR_BEHIND, _LONG = 3, 0.1


def prepare_process():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # A collection would walk all that torch has imported, at the cost of whoever happened to run.
    gc.freeze()


def time_row(row, device, rounds):
    """For each library, the seconds of each round."""
    if row.ranks > 1:
        return launch(_time_on_a_rank, str(row), rounds, backend="gloo", nprocs=row.ranks)[0]
    return _time_rounds(row, row.batches(device), rounds, time.process_time if device == "cpu" else _clock)


def _time_on_a_rank(title, rounds):
    prepare_process()
    row = row_named(title)
    return _time_rounds(row, row.batches("cpu", seed=world().rank), rounds, _clock)


def _clock():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _time_rounds(row, batches, rounds, clock):
    inputs = {use.library: [use.arguments(batch) for batch in batches] for use in row.uses}
    # This is also the warm-up, in which kernels are compiled or loaded.
    check_agreement(row, [_epoch(use, inputs[use.library]) for use in row.uses])

    measure = _time_compute if row.only_compute else _time_epoch
    times, uses = {use.library: [] for use in row.uses}, row.uses
    for _ in range(rounds):
        for use in uses:
            use.reset()
            times[use.library].append(measure(use, inputs[use.library], clock))
            use.reset()
        if row.ranks == 1:
            uses = [uses[0], *_still_in_the_race(uses[1:], times)]
    return times


def _still_in_the_race(peers, times):
    best = {use.library: min(times[use.library]) for use in peers}
    return [use for use in peers if best[use.library] < max(_FAR_BEHIND * min(best.values()), _LONG)]


def _epoch(use, inputs):
    update = use.update
    for arguments in inputs:
        update(*arguments)
    return use.compute()


def _time_epoch(use, inputs, clock):
    return _seconds(clock, _epoch, use, inputs)


def _time_compute(use, inputs, clock):
    """An update comes before each compute, so that no library has a cached result."""
    times = []
    for arguments in inputs:
        use.update(*arguments)
        times.append(_seconds(clock, use.compute))
    return median(times)


def _seconds(clock, function, *arguments):
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    start = clock()
    function(*arguments)
    return clock() - start
