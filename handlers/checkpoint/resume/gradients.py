"""The gradients of an accumulation that is under way.

An optimizer's step marks its gradients as spent. A backward pass replaces a gradient or changes it in
place, and either voids the mark.
"""

import warnings
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.amp import GradScaler  # pyright: ignore[reportPrivateImportUsage]
from torch.nn import Module
from torch.optim import Optimizer

from ....distributed.backends.torch.dtensors import is_dtensor, local_part
from ....distributed.backends.torch.sharded_modules import holds_back_gradients
from ....distributed.exchange.channel import Channel
from ..fitting import fitted
from .differences import send_to_writer, unlike_the_writers, unpack
from .parameters import all_parameters, first_names, of_kind, optimized_by

_MARKS, _IS_WATCHED = "_instep_spent_at", "_instep_is_watched"

# What is saved of a gradient that no step will use as it is. It is not None, because after
# zero_grad(set_to_none=False) an optimizer still steps a parameter that gets no new gradient.
_CLEARED = "cleared"


def watch_steps(optimizer: Optimizer) -> None:
    optimizer = _innermost(optimizer)
    # A wrapper that skips Optimizer.__init__ takes no hooks. Its gradients are always saved.
    if not vars(optimizer).get(_IS_WATCHED) and hasattr(optimizer, "_optimizer_step_post_hooks"):
        optimizer.register_step_post_hook(_mark_spent)
        vars(optimizer)[_IS_WATCHED] = True


def capture_gradients(
    objects: Mapping[str, Any], optimizers: Iterable[Optimizer], channel: Channel, writer: int, tag: str
) -> dict[str, Any]:
    """The writer's, and by rank those that are unlike them. Every rank calls it."""
    owners: dict[int, list[int]] = {}
    for optimizer in map(_innermost, optimizers):
        for parameter in optimized_by(optimizer):
            owners.setdefault(id(parameter), []).append(id(optimizer))
    parameters = all_parameters(objects)
    gradients = {
        name: _to_save(parameters[name].grad, owners.get(key, []))
        for key, name in first_names(parameters).items()
        if parameters[name].is_leaf
    }
    sharded = {name: each for name, each in gradients.items() if is_dtensor(parameters[name])}
    own = unlike_the_writers(
        {name: gradients[name] for name in gradients if name not in sharded}, channel, writer, tag
    )
    if sharded:
        gradients |= _without_cleared(sharded, objects, channel, tag)
    return {
        "writer": {name: each for name, each in gradients.items() if each is not None},
        "frozen": [name for name in gradients if not parameters[name].requires_grad],
        "by_rank": send_to_writer(own, channel, writer, tag),
    }


def fitted_gradients(objects: Mapping[str, Any], saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Reads this rank's part of those that a sharded checkpoint has yet to give."""
    stored = {name: each for name, each in saved["writer"].items() if not isinstance(each, torch.Tensor)}
    return {**saved, "writer": saved["writer"] | _fitted(stored, objects)}


def restore_gradients(
    objects: Mapping[str, Any], saved: Mapping[str, Any], saved_size: int, channel: Channel
) -> None:
    parameters = all_parameters(objects)
    if saved_size == channel.size and not any(map(is_dtensor, parameters.values())):
        gradients = saved["writer"] | unpack(saved["by_rank"].get(channel.rank))
    else:
        gradients = _fitted(_mean_over_ranks(saved, saved_size, channel.size), objects)
    # One that the script has frozen since must not be stepped.
    restored = {
        id(parameter): gradients[name]
        for name, parameter in parameters.items()
        if name in gradients and (parameter.requires_grad or name in saved["frozen"])
    }
    for parameter in (each for each in parameters.values() if each.is_leaf):
        _set_gradient(parameter, restored.get(id(parameter)))
    devices = (each.device for each in parameters.values() if torch.is_tensor(restored.get(id(each))))
    if (device := next(devices, None)) is not None:
        for scaler in of_kind(objects, GradScaler).values():
            # It refuses to step until it has scaled something, and the step may come before the next batch.
            scaler.scale(torch.zeros((), device=device))


def _fitted(gradients: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, Any]:
    return fitted(gradients, {(name,): each for name, each in all_parameters(objects).items()})


def _without_cleared(
    gradients: Mapping[str, Any], objects: Mapping[str, Any], channel: Channel, tag: str
) -> dict[str, Any]:
    """Of sharded parameters. A gradient is cleared only if it is zero on every rank."""
    tensors = {name: each for name, each in gradients.items() if isinstance(each, torch.Tensor)}
    parts = (part for model in of_kind(objects, Module).values() for part in model.modules())
    nonzero = [name for name, each in tensors.items() if local_part(each).any()]
    by_rank, held_back = zip(
        *channel.gather(tag, (nonzero, any(map(holds_back_gradients, parts)))), strict=True
    )
    if any(held_back):
        warnings.warn(
            "Checkpoint cannot save the gradients that fully_shard holds back while it does not reduce them, "
            "so after a resume from this step the accumulation lacks its earlier batches. Save where the "
            "optimizer has just stepped, or leave set_requires_gradient_sync and set_requires_all_reduce on.",
            stacklevel=1,
        )
    return dict.fromkeys(tensors.keys() - set().union(*by_rank), _CLEARED)


def _innermost(optimizer: Optimizer) -> Optimizer:
    """A wrapper such as accelerate's is called at every batch, and steps the real one now and then."""
    inner = vars(optimizer).get("optimizer")
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer


def _mark_spent(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    for parameter in optimized_by(optimizer):
        if (gradient := parameter.grad) is not None:
            vars(gradient).setdefault(_MARKS, {})[id(optimizer)] = _version_of(gradient)


def _version_of(gradient: torch.Tensor) -> tuple[int, int]:
    """fully_shard adds to a DTensor's local part, which the DTensor's own count does not show."""
    return gradient._version, local_part(gradient)._version


def _to_save(gradient: torch.Tensor | None, owners: list[int]) -> torch.Tensor | str | None:
    if gradient is None:
        return None
    marks = vars(gradient).get(_MARKS, {})
    is_spent = bool(owners) and all(marks.get(owner) == _version_of(gradient) for owner in owners)
    if gradient.layout != torch.strided:
        return None if is_spent else gradient.detach().cpu()
    if is_spent:
        return _CLEARED
    if is_dtensor(gradient):
        return gradient.detach()
    # torch.save would write the whole of DDP's bucket for a view of it.
    is_view = gradient.device.type == "cpu" and gradient.untyped_storage().nbytes() > gradient.nbytes
    on_host = gradient.detach().to("cpu", copy=is_view)
    return on_host if on_host.any() else _CLEARED


def _set_gradient(parameter: torch.Tensor, saved: torch.Tensor | str | None) -> None:
    present = parameter.grad
    if saved is None:
        parameter.grad = None
    elif isinstance(saved, str):
        parameter.grad = torch.zeros_like(parameter) if present is None else present.detach().zero_()
    elif present is not None and present.layout == saved.layout == torch.strided:
        # It may be a view of a buffer that the script keeps.
        present.detach().copy_(saved)
    else:
        parameter.grad = saved.to(parameter.device, getattr(parameter, "grad_dtype", None) or parameter.dtype)


def _mean_over_ranks(saved: Mapping[str, Any], saved_size: int, size: int) -> dict[str, Any]:
    """Averaged over any number of ranks, it gives what the saved ranks' gradients would have given."""
    writers, shares, counts = saved["writer"], {}, {}
    for own in map(unpack, saved["by_rank"].values()):
        for name, gradient in own.items():
            counts[name] = counts.get(name, 0) + 1
            if isinstance(gradient, torch.Tensor):
                shares[name] = [reduce(torch.add, shares.get(name, []), gradient / saved_size)]
    for name, count in counts.items():
        if isinstance(writers.get(name), torch.Tensor):
            shares.setdefault(name, []).append(writers[name] * ((saved_size - count) / saved_size))
    if shares:
        warnings.warn(
            f"The checkpoint is from the middle of a gradient accumulation at a world size of {saved_size}, "
            f"and this job's is {size}. The ranks' gradients differed, so every rank goes on with their "
            "mean, which rounds differently. For the same bits, resume at the same world size.",
            stacklevel=1,
        )
    return writers | {name: reduce(torch.add, each) for name, each in shares.items()}
