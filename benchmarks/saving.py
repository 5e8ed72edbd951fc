"""How long a save blocks training, and how much memory a save and a resume take. It needs Linux and glibc.

    python benchmarks/saving.py --mib 1024

The state is a model's weights and Adam's two moments. Each row runs in new processes.
"""

import argparse
import math
import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine, Events
from markdown_tables import print_head, print_row
from peak_memory import PeakMemory
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from instep.distributed import launch, world
from instep.handlers import Checkpoint

MIB = 1 << 20
LAYERS, SAVES, STEP_SECONDS = 24, 6, 0.1
MANY_BATCHES = range(100_000)


class Saver:
    """A way to save. This one is done when `save` returns."""

    def __init__(self, objects, folder, trainer):
        self.objects, self.path = objects, folder / "checkpoint"

    def state(self):
        return {name: each.state_dict() for name, each in self.objects.items()}

    def is_done(self):
        return True

    def remove(self):
        """Outside the timing, which favours the peers: instep removes its old checkpoint as it saves."""
        if world().rank == 0:
            shutil.rmtree(self.path)


class TorchSave(Saver):
    def save(self):
        self.path.mkdir()
        torch.save(self.state(), self.path / "state.pt")


class GatheredTorchSave(Saver):
    def save(self):
        model, optimizer = self.objects.values()
        model, optimizer = get_state_dict(
            model, optimizer, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
        )
        if world().rank == 0:
            self.path.mkdir()
            torch.save({"model": model, "optimizer": optimizer}, self.path / "state.pt")
        world().barrier()


class DcpSave(Saver):
    def save(self):
        dcp.save(self.state(), checkpoint_id=self.path)


class AsyncSave(Saver):
    def __init__(self, *arguments, keeps_stager=False):
        super().__init__(*arguments)
        self.group = torch.distributed.new_group()
        on_cpu = StagingOptions(
            use_pinned_memory=False,
            use_shared_memory=False,
            use_async_staging=False,
            use_non_blocking_copy=False,
        )
        self.stager = DefaultStager(on_cpu) if keeps_stager else None

    def save(self):
        options = {"checkpoint_id": self.path, "process_group": self.group, "async_stager": self.stager}
        self.future = dcp.async_save(self.state(), **options)

    def is_done(self):
        # The result is asked for so that a failed save raises.
        return self.future.done() and self.future.result() is not None


class Instep:
    def __init__(self, objects, folder, trainer, background=False):
        self.checkpoint = Checkpoint(objects | {"trainer": trainer}, folder, background=background)
        self.trainer, self.asked, self.saved = trainer, 0, 0
        trainer.add_event_handler(Checkpoint.SAVED_CHECKPOINT, self.count)

    def save(self):
        self.asked += 1
        self.checkpoint(self.trainer)

    def count(self):
        self.saved += 1

    def is_done(self):
        return self.saved == self.asked

    def remove(self):
        """The next save does."""


# The title, whether the state is sharded over 2 ranks, and the saver.
SAVERS = [
    ("`torch.save`", False, TorchSave),
    ("instep", False, Instep),
    ("instep, in the background", False, partial(Instep, background=True)),
    ("`torch.save` of the gathered state", True, GatheredTorchSave),
    ("`torch.distributed.checkpoint.save`", True, DcpSave),
    ("`async_save`", True, AsyncSave),
    ("`async_save`, with a stager that is kept", True, partial(AsyncSave, keeps_stager=True)),
    ("instep, sharded", True, Instep),
    ("instep, sharded, in the background", True, partial(Instep, background=True)),
]
# The title, whether the state is sharded, and the number of ranks.
RESUMES = [("Ordinary", False, 2), ("Sharded", True, 2), ("Sharded, saved by 2 ranks", True, 3)]


class Timing(NamedTuple):
    blocked: float
    until_written: float


def build(mib, is_sharded):
    width = math.isqrt(mib * MIB // (3 * LAYERS * torch.float32.itemsize))
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
    if is_sharded:
        mesh = init_device_mesh("cpu", (world().size,))
        for module in *model, model:
            fully_shard(module, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}


def fill_the_moments(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()


def measure_saves(mib, is_sharded, make_saver, folder):
    """Saves between the steps of a trainer. All time outside a step counts, until the save is done."""
    objects, timings = build(mib, is_sharded), []
    fill_the_moments(**objects)

    def steps():
        """Each says whether to save after it."""
        for _ in range(SAVES):
            world().barrier()
            start, in_steps = time.perf_counter(), 0
            yield True
            while not saver.is_done():
                began = time.perf_counter()
                time.sleep(STEP_SECONDS)
                in_steps += time.perf_counter() - began
                yield False
            seconds = time.perf_counter() - start
            timings.append(Timing(seconds - in_steps, seconds))
            world().barrier()
            saver.remove()
        trainer.terminate()
        yield False

    script = steps()
    trainer = Engine(lambda engine, batch: next(script))
    saver = make_saver(objects, folder, trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(lambda engine, _: engine.state.output), saver.save)
    memory = PeakMemory()
    trainer.run(MANY_BATCHES)
    return timings, memory.rise_mib()


def measure_resume(mib, is_sharded, folder):
    objects, rises = build(mib, is_sharded), []
    trainer = Engine(lambda engine, batch: None)
    Checkpoint(objects | {"trainer": trainer}, folder, resume=True)

    @trainer.on(Checkpoint.RESUMED)
    def stop():
        rises.append(memory.rise_mib())
        trainer.terminate()

    memory = PeakMemory()
    trainer.run(MANY_BATCHES)
    return rises[0]


def print_saves(mib, folders):
    print_head(
        "Save",
        "Ranks",
        "Blocked, first, s",
        "Blocked, later, s",
        "Later / `torch.save`",
        "Until written, s",
        "Rise of peak RSS, MiB",
        "Share, MiB",
    )
    baseline = None
    for title, is_sharded, make_saver in SAVERS:
        ranks, folder = 2 if is_sharded else 1, folders[is_sharded]
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        results = launch(measure_saves, mib, is_sharded, make_saver, folder, backend="gloo", nprocs=ranks)
        by_rank, rises = zip(*results, strict=True)
        first, *later = (max(timings) for timings in zip(*by_rank, strict=True))
        blocked, until_written = map(statistics.median, zip(*later, strict=True))
        baseline = baseline or blocked
        figures = [f"{each:.2f}" for each in (first.blocked, blocked, blocked / baseline, until_written)]
        print_row(title, ranks, *figures, round(max(rises)), mib // ranks)


def print_resumes(mib, folders):
    print_head("Resume", "Ranks", "Rise of peak RSS, MiB", "Share, MiB", "Rise / share")
    for title, is_sharded, ranks in RESUMES:
        rise = max(launch(measure_resume, mib, is_sharded, folders[is_sharded], backend="gloo", nprocs=ranks))
        share = mib // ranks if is_sharded else mib
        print_row(title, ranks, round(rise), share, f"{rise / share:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the state")
    parser.add_argument("--folder", help="an existing folder, on the disk that is to be measured")
    options = parser.parse_args()
    if options.mib < 3:
        parser.error(f"--mib must be at least 3, got {options.mib}")

    print(f"A state of {options.mib} MiB, torch {torch.__version__}")
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        # By whether the state is sharded. The resumes read what the last saver of each kind left.
        folders = {False: Path(root, "ordinary"), True: Path(root, "sharded")}
        print_saves(options.mib, folders)
        print_resumes(options.mib, folders)


if __name__ == "__main__":
    main()
