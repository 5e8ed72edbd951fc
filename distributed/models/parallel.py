"""Data-parallel training on any backend."""

from contextlib import nullcontext
from functools import partial

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ...common.arguments import check_int
from ...common.nested import map_tensors
from ..backends.gradients import Averaging, sparse_parameters
from ..backends.torch.dtensors import is_dtensor
from ..backends.torch.sharded_modules import fully_sharded_parts
from ..discovery import GroupLike, resolve
from ..group import Group
from .agreement import check_alike, copy_from_rank_zero, describe
from .backward import PlainWatch
from .ddp import DdpWatch
from .no_sync import NoSync, offer_no_sync
from .optimizer import start_from_rank_zero
from .parameters import SharedParameters, replicated
from .replicas import count_replicas, register_replica
from .seeding import seed_ranks


def parallelize(
    model: Module,
    optimizer: Optimizer,
    *,
    reproducible: bool = False,
    find_unused_parameters: bool = False,
    seed: int | None = None,
    group: GroupLike = None,
) -> tuple[Module, Optimizer]:
    """Prepares a model and its optimizer for data-parallel training, on any backend.

    It moves both to this rank's device, and gives them rank 0's weights, buffers, hyperparameters and
    optimizer state. From then on, gradients are averaged over the ranks as each backward pass ends, so
    clipping, accumulation and further optimizers work alike on all backends. Every rank's gradient counts
    equally, also if the ranks' shares of a batch differ by one sample. All ranks must call it.

    Parameters may be frozen, unfrozen and added later, on all ranks alike.

    The returned model has DDP's ``no_sync()`` on every backend and at every world size. Inside that block
    gradients stay on their rank. The next forward and backward pass outside it averages all that has
    accumulated. Keep a batch's forward and backward pass on the same side of the block.

    >>> model = torch.nn.Linear(2, 1)
    >>> model, optimizer = parallelize(model, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> *early, last = torch.ones(4, 8, 2, device=next(model.parameters()).device)
    >>> with model.no_sync():
    ...     for batch in early:
    ...         model(batch).mean().backward()
    >>> model(last).mean().backward()
    >>> optimizer.step()

    A step with a gradient that was not averaged gives a warning. Under torch.distributed that also happens
    if you train through the original model instead of the returned one.

    Args:
        model: The same architecture on every rank. Each rank keeps a whole copy.
        optimizer: The model's optimizer, with the same class and parameter groups on every rank.
        reproducible: Sum gradients in rank order, so that a run repeats and resumes bit for bit. On three or
            more ranks the order can otherwise change between runs. The price is that every rank receives
            every other rank's gradients.
        find_unused_parameters: Set it if some parameters take no part in some steps. A rank that did not use
            a parameter contributes a gradient of zero.
        seed: Gives each rank its own random stream, made from this number and its rank in the job, in torch,
            NumPy, ``random`` and on its device. Ranks that are threads share the host's generators.
        group: The ranks that train together. The default is `world`.

    Returns:
        The model to train with, and the optimizer. Under torch.distributed the model is a
        DistributedDataParallel.

    Raises:
        MismatchError: The ranks' models, optimizers or options differ. It names the first difference.
        ValueError: The model is sharded, as by ``fully_shard``, which averages gradients itself.
    """
    group = resolve(group)
    channel = group._channel
    backend = channel.backend
    # Its number keeps the gradients of two models from being averaged with each other.
    gather = partial(channel.gather, f"gradient averaging for model {1 + count_replicas(channel)}")
    averaging = Averaging(gather, reproducible, find_unused_parameters)
    with channel.guard("parallelize"):
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        _check_not_sharded(model)
        if seed is not None:
            seed = check_int("seed", seed, minimum=0)
        if backend.device.type == "xla" and any(each.requires_grad for each in sparse_parameters(model)):
            raise ValueError("XLA has no sparse gradients. Build the model's embeddings with sparse=False.")
        if backend.device.type != "cpu":
            _move(model, optimizer, backend.device)
    shared = SharedParameters(model, optimizer, group)
    with channel.guard("parallelize"):
        facts = _facts(model, shared, averaging, seed) if group.size > 1 else {}
    check_alike(facts, group, "parallelize", "Give parallelize the same model and options on every rank.")

    start_from_rank_zero(optimizer, shared.names, group)
    model = _average_gradients(model, optimizer, shared, averaging, group)
    optimizer.register_step_post_hook(lambda *_: backend.end_step())
    register_replica(model, channel)
    if seed is None:
        backend.seed_device(None)
    else:
        seed_ranks(seed, group)
    return model, optimizer


def _check_not_sharded(model: Module) -> None:
    """Parameters that DDP is told to ignore may be."""
    shared = (each for _, each in replicated(model, model.named_parameters()))
    if model in fully_sharded_parts(model) or any(map(is_dtensor, shared)):
        raise ValueError(
            "parallelize keeps a whole copy of the model on each rank, but this model is sharded. Leave "
            "parallelize out: fully_shard averages the gradients itself. To train a tensor-parallel model "
            'on several batches at once, add fully_shard(model, mesh=mesh["dp"]).'
        )


def _facts(model: Module, shared: SharedParameters, averaging: Averaging, seed: int | None) -> dict[str, str]:
    weights = sum(parameter.numel() for parameter in shared.of_model)
    buffers = enumerate(replicated(model, model.named_buffers()))
    return {
        "reproducible": str(bool(averaging.reproducible)),
        "find_unused_parameters": str(bool(averaging.find_unused_parameters)),
        "the seed": "none" if seed is None else "a number",
        "the model": f"{weights} weights in {len(shared.of_model)} tensors",
        **shared.facts(),
        **{f"buffer {place}": f"{name}, {describe(buffer)}" for place, (name, buffer) in buffers},
    }


def _average_gradients(
    model: Module, optimizer: Optimizer, shared: SharedParameters, averaging: Averaging, group: Group
) -> Module:
    """Returns the model to train, which starts from rank 0's weights."""
    backend = group._channel.backend
    buffers = [buffer for _, buffer in replicated(model, model.named_buffers())]
    if backend.has_ddp:
        copy_from_rank_zero([each for each in buffers if each.is_sparse], group, "parallelize")
        model = DdpWatch(shared, averaging, backend).wrap(model, optimizer)
    elif group.size > 1:
        copy_from_rank_zero([*shared.of_model, *buffers], group, "parallelize")
        PlainWatch(shared, backend.averager(model, averaging), NoSync.of(model), backend).watch(optimizer)
    else:
        offer_no_sync(model, nullcontext)
    return model


def _move(model: Module, optimizer: Optimizer, device: torch.device) -> None:
    """A move to XLA makes new parameters and unties shared ones, so both are put right afterwards."""
    before = dict(model.named_parameters(remove_duplicate=False))
    model.to(device)
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for name, old in before.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, moved.setdefault(old, model.get_parameter(name)))

    for parameters in (group["params"] for group in optimizer.param_groups):
        parameters[:] = [moved.get(parameter, parameter) for parameter in parameters]
    for old in [parameter for parameter in optimizer.state if parameter in moved]:
        # Optimizers keep their step counters on the host.
        state = map_tensors(lambda t: t.to(device) if t.ndim else t, optimizer.state.pop(old))
        optimizer.state[moved[old]] = state
