"""For tests of the watchdog."""

import re
import sys
import time
from functools import partial
from types import FunctionType

import torch
from ignite.engine import Engine

from instep.distributed import parallelize, settings, world
from instep.distributed.errors import name_ranks

from lines import line, own_input, sgd

WARNING_SECONDS = 1.0
# Long enough for a report, if there is to be one.
LONG = 2.5 * WARNING_SECONDS


class Reports:
    def __init__(self, folder):
        self.folder, self._path, self._usual = folder, folder / "stderr", settings._WARNING_SECONDS
        self._path.touch()

    def start(self):
        sys.stderr = self
        settings._WARNING_SECONDS = WARNING_SECONDS

    def stop(self):
        sys.stderr, settings._WARNING_SECONDS = sys.__stderr__, self._usual

    def write(self, text):
        with self._path.open("a") as file:
            return file.write(text)

    def flush(self):
        pass

    @property
    def all(self):
        """With the columns' padding taken out."""
        return [squeeze(text) for text in self._path.read_text().split("instep: ")[1:]]

    @property
    def block(self):
        """``block(count=1, then=0)`` sleeps until there are that many reports, and ``then`` seconds more.

        It passes for a function of the standard library, so that the report shows its caller's line.
        """
        namespace = {"__name__": "time", "time": time}
        return partial(FunctionType(_block.__code__, namespace, argdefs=(1, 0)), self._path)


def _block(path, count, then):
    end = time.monotonic() + 60
    while path.read_text().count("instep: ") < count and time.monotonic() < end:
        time.sleep(0.05)
    time.sleep(then)


def squeeze(text):
    return re.sub(r"(?<=\S)  +", " | ", text)


def line_of(function, text):
    """Such as "test_x.py:17 in step", for the line of that function's file which ends in that comment."""
    code = function.__code__
    with open(code.co_filename) as file:
        (number,) = (number for number, each in enumerate(file, 1) if each.endswith(f"# {text}\n"))
    return f"{code.co_filename.rpartition('/')[2]}:{number} in {code.co_name}"


def others_than(rank, size):
    return name_ranks(set(range(size)) - {rank})


def trainer_of(step, **options):
    """``step`` takes the engine and the loss."""
    model = line(1.0)
    model, optimizer = parallelize(model, sgd(model, lr=0.0), **options)

    def update(engine, batch):
        optimizer.zero_grad()
        step(engine, model(own_input()).sum())
        optimizer.step()

    trainer = Engine(update)
    trainer.model = model
    return trainer


def backward(engine, loss):
    loss.backward()  # backward


def own_collective():
    """One that instep knows nothing of."""
    number = torch.ones(1, device=world().device)
    if world().backend == "horovod":
        import horovod.torch as hvd

        number = hvd.allreduce(number, name="own", op=hvd.Sum)
    elif world().backend == "xla":
        import torch_xla
        import torch_xla.core.xla_model as xm

        options = {"channel_id": 1, "use_global_device_ids": True, "groups": [list(range(world().size))]}
        torch_xla.sync()
        number = xm.all_gather(number, pin_layout=False, **options)
        torch_xla.sync()
    else:
        torch.distributed.all_reduce(number)
    return number.cpu().sum().item()
