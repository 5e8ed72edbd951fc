"""Ranks that add up their numbers once. With --then, they do it again when the test has made its fault."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from joining import WAYS, run_as_rank

from instep.distributed import world

parser = argparse.ArgumentParser()
parser.add_argument("way", choices=WAYS)
parser.add_argument("--first", choices=["exchange", "collective"], default="exchange")
parser.add_argument("--then", choices=["exchange", "collective"])
parser.add_argument("--when", type=Path, help="the file that tells them to go on")
parser.add_argument("--deadline", help="INSTEP_TIMEOUT, once all have started")
parser.add_argument("--absent", type=int, help="a rank that does not go on")
options = parser.parse_args()


def say(text):
    """In one piece, since other threads write too."""
    sys.stdout.write(f"{text}\n")


def exchange():
    return sum(world().all_gather(dist.get_rank() + 1))


def collective():
    number = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(number)
    return number.item()


def timed(name):
    start = time.monotonic()
    try:
        return {"exchange": exchange, "collective": collective}[name]()
    except Exception as error:
        say(f"{type(error).__name__} after {time.monotonic() - start:.1f} s")
        raise


def main():
    if options.way == "not-gloo":
        # Its collectives wait for nobody, and a short deadline must not count the others' start.
        store = dist.group.WORLD.get_group_store()
        store.set(f"started {dist.get_rank()}", "")
        store.wait([f"started {rank}" for rank in range(dist.get_world_size())])
    if options.deadline and not options.then:
        os.environ["INSTEP_TIMEOUT"] = options.deadline
    say(f"rank {dist.get_rank()} got {timed(options.first)} in process {os.getpid()}")
    if options.then:
        while not options.when.exists() or dist.get_rank() == options.absent:
            time.sleep(0.02)
        os.environ["INSTEP_TIMEOUT"] = options.deadline
        say(f"then it got {timed(options.then)}")


run_as_rank(options.way, main)
