"""The job of examples/train.py, changed from outside for what a trial needs."""

import copy
import sys
import threading
from functools import partial
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from instep.distributed import world

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))

# So that on 3 ranks too, each part is more than the 16 MiB that one request to a store carries.
_BALLAST_SHAPE = 54, 1 << 18
# It belongs to the process, which may hold several ranks.
_generator_lock = threading.Lock()


def build(task, place, saving):
    import train

    if world().backend == "xla":
        _take_turns_to_make(task, train.TASKS)
    unsharded = []
    if saving.is_sharded:
        train.parallelize = partial(_shard_model_and_optimizer, unsharded)
    if saving.is_in_background:
        train.Checkpoint = partial(train.Checkpoint, background=True)
    job = train.build(task, place)
    job.unsharded = unsharded[0] if unsharded else None
    if saving.overwrites:
        job.latest.filename_pattern = "latest.pt"
    if saving.is_large:
        ballast = torch.nn.Embedding.from_pretrained(torch.zeros(_BALLAST_SHAPE))
        job.latest.to_save |= {"ballast": _shard(ballast) if saving.is_sharded else ballast}
    return job


def whole_model(job):
    """Every rank calls it, as it does `whole_weights` and `whole_state`."""
    if job.unsharded is None:
        return job.model
    job.unsharded.load_state_dict(dict(zip(job.unsharded.state_dict(), whole_weights(job), strict=True)))
    return job.unsharded


def whole_weights(job):
    return [_whole(tensor) for tensor in job.model.state_dict().values()]


def whole_state(job):
    """The weights, and all that the optimizer keeps for them."""
    states = [job.optimizer.state.get(parameter, {}) for parameter in job.model.parameters()]
    return whole_weights(job) + [_whole(state[key]) for state in states for key in sorted(state)]


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _shard_model_and_optimizer(unsharded, model, optimizer, **_):
    unsharded.append(copy.deepcopy(model))
    # As in any job, the ranks' generators must differ.
    torch.manual_seed(world().rank)
    return _shard(model), type(optimizer)(model.parameters(), lr=optimizer.defaults["lr"])


def _shard(model):
    mesh = init_device_mesh("cpu", (world().size,))
    for module in *(layer for layer in model.children() if isinstance(layer, torch.nn.Linear)), model:
        fully_shard(module, mesh=mesh)
    return model


def _take_turns_to_make(task, tasks):
    """Threads share torch's generator, so their first weights repeat only if they take turns."""
    make = tasks[task]

    def make_alone():
        world().barrier()
        with _generator_lock:
            torch.manual_seed(0)
            return make()

    world().barrier()
    tasks[task] = make_alone
