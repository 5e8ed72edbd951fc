"""Times the libraries in turn, round after round, so that a change in the machine's load hits all alike."""

import time
from statistics import median

import suites
import torch
from ignite.engine import Engine
from libraries import check_agreement

from instep.distributed import world
from instep.distributed.discovery import channel_of


def seconds(function, *args):
    def now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    function(*args)
    return now() - start


def time_epochs(suite, batches, rounds):
    """For each library, the seconds of each round's epoch with compute, less those of the bare Engine."""
    engines = {name: Engine(lambda engine, batch: batch) for name in ["bare", *suite]}
    for name, metrics in suite.items():
        metrics.attach(engines[name])
    results = {name: engine.run(batches).metrics for name, engine in engines.items()}
    for name in suite:
        check_agreement(results["instep"], results[name], name)

    times = [{name: seconds(engine.run, batches) for name, engine in engines.items()} for _ in range(rounds)]
    return {name: [each[name] - each["bare"] for each in times] for name in suite}


def time_computes(batches, rounds):
    """Runs on each rank. An update comes before each compute, so that no library has a cached result."""
    suite, own = suites.five(world().device, 10, grouped=True), batches[world().rank :: world().size]
    own = [tuple(tensor.to(world().device) for tensor in batch) for batch in own]
    results = {}
    for name, metrics in suite.items():
        for batch in own:
            metrics.update(batch)
        before = channel_of(None)._exchanges
        results[name] = metrics.compute()
        assert channel_of(None)._exchanges - before == (name == "instep")
        check_agreement(results["instep"], results[name], name)

    def one(metrics):
        metrics.update(own[0])
        torch.distributed.barrier()
        return seconds(metrics.compute)

    times = [
        {name: median(one(metrics) for _ in range(15)) for name, metrics in suite.items()}
        for _ in range(rounds)
    ]
    return {name: [each[name] for each in times] for name in suite}
