"""Runs an evaluation that ends in the same way on every rank."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ignite.engine import Engine, Events
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ...distributed.data.padding import warn_if_padded
from ...distributed.discovery import GroupLike, channel_of, resolve
from ...distributed.models.replicas import replicas_alike
from ..engine.run import check_engine

_SEARCH_DEPTH = 3


def evaluate(
    evaluator: Engine, loader: Iterable[Any], *, model: Module | None = None, group: GroupLike = None
) -> dict[str, Any]:
    """Runs ``evaluator`` once over ``loader``, and returns its metrics. Every rank must call it.

    Unlike ``evaluator.run``, it allows for a rank with no batches and for data whose length changes
    between runs. If one rank raises, all do. Every rank evaluates with rank 0's buffers, such as
    BatchNorm's statistics.

    Args:
        model: The model whose buffers to even out. Those from `parallelize` are known, and a
            DistributedDataParallel that the evaluator's step refers to is found.
        group: The ranks that take part. The evaluator's metrics must be on the same ones.
    """
    channel = channel_of(group)
    with channel.guard("evaluate"):
        check_engine("evaluator", evaluator)
        warn_if_padded(loader)
        _forget_last_run(evaluator)
        models = [model] if model is not None else _ddp_models(evaluator._process_function, _SEARCH_DEPTH)

        def listen() -> None:
            channel.raise_if_others_failed("evaluate")

        with (
            replicas_alike(models, resolve(group)),
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, listen),
        ):
            # The engine refuses data whose length is 0, but takes an iterator that turns out empty.
            _run(evaluator, iter(()) if evaluator._get_data_length(loader) == 0 else loader)
        channel.gather("the end of evaluate")
    return dict(evaluator.state.metrics)


def _run(evaluator: Engine, data: Iterable[Any]) -> None:
    if "global_epoch" in inspect.signature(evaluator.run).parameters:
        # MONAI's own run takes no data, and leaves out a rank that has no batches.
        Engine.run(evaluator, data)
    else:
        evaluator.run(data)


def _forget_last_run(evaluator: Engine) -> None:
    """The engine would reuse that run's length and results, or go on with it if it ended early."""
    state = evaluator.state
    state.max_epochs = state.max_iters = state.epoch_length = None
    state.metrics = {}
    evaluator._internal_run_generator = evaluator._dataloader_iter = evaluator._init_iter = None


def _ddp_models(holder: Any, depth: int) -> Iterator[Module]:
    if isinstance(holder, Module):
        yield from (part for part in holder.modules() if isinstance(part, DistributedDataParallel))
    elif depth:
        for value in _referents(holder):
            yield from _ddp_models(value, depth - 1)


def _referents(holder: Any) -> Iterable[Any]:
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if inspect.ismethod(holder):
        return [holder.__func__, holder.__self__]
    if inspect.isfunction(holder):
        # A closure with a variable that has no value yet cannot be read.
        with suppress(ValueError):
            names = inspect.getclosurevars(inspect.unwrap(holder))
            return [*names.nonlocals.values(), *names.globals.values(), *(holder.__defaults__ or ())]
    if inspect.ismodule(holder) or inspect.isclass(holder):
        return []
    return list(getattr(holder, "__dict__", {}).values())
