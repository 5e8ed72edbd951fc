"""Runs an evaluation that ends in the same way on every rank."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

from ignite.engine import Engine, Events
from torch.nn import Module

from ...common.nested import leaves, spell
from ...distributed.data.coverage import first_batch_digest, warn_if_all_equal, warn_if_miscounting
from ...distributed.discovery import GroupLike, channel_of, is_local, resolve
from ...distributed.models.replicas import has_replicas, replicas_alike
from ...distributed.models.sharded import ShardedModels
from ..engine import internals
from ..engine.lockstep import gather_at_event
from ..engine.run import Run
from .hidden_models import warn_of_hidden_drift, watching_first_step
from .models import models_behind
from .sharded_steps import in_lockstep

Models = Module | Iterable[Module] | Mapping[Any, Module] | None


def evaluate(
    evaluator: Engine, loader: Iterable[Any], *, model: Models = None, group: GroupLike = None
) -> dict[str, Any]:
    """Runs ``evaluator`` once over ``loader``, and returns its metrics. Every rank must call it.

    Unlike ``evaluator.run``, it allows for a rank with no batches and for data whose length changes
    between runs. If one rank raises, all do. It warns of a loader that repeats or loses samples.
    Every rank evaluates with rank 0's buffers, such as BatchNorm's statistics. Caches are left alone:
    buffers that are not persistent, or differ in shape.

    A sharded model needs all its ranks in each forward pass. So a rank that has run out calls the step on a
    batch again, which no metric or handler sees.

    Args:
        model: A model whose buffers to even out, or a list or dict of them. Those from `parallelize` are
            known. A sharded model or a DistributedDataParallel that the evaluator's step refers to is found.
        group: The ranks that take part. The evaluator's metrics must be on the same ones.
    """
    return evaluate_for(None, evaluator, loader, model, group)


def evaluate_for(
    trainer: Run | None, evaluator: Engine, loader: Iterable[Any], model: Models, group: GroupLike
) -> dict[str, Any]:
    channel = channel_of(group)
    with channel.guard("evaluate"):
        run, given = Run.of(evaluator, "evaluator"), named_models(model)
        repeats_count = run.repeats_count
        warn_if_miscounting(loader, repeats_count)
        _forget_last_run(evaluator)

        found, hidden = models_behind(evaluator), {}
        # A rank that evaluates alone may merely refer to a sharded model. If it calls one, it is told.
        sharded = ShardedModels([*given.values(), *(() if is_local(group) else found.values())])
        left_out = ShardedModels(each for each in found.values() if each not in sharded.models)
        knows_a_model = given or any(map(_has_tensors, found.values())) or has_replicas(channel)
        is_blind = (channel.size > 1 and not knows_a_model) or (left_out.models and not given)
        digests: list[str | None] = []

        def look_at_first_batch() -> None:
            if not digests and channel.size > 1 and not sharded.partners:
                digests.append(first_batch_digest(loader, evaluator.state.batch))

        def listen() -> None:
            channel.raise_if_others_failed("evaluate")

        with (
            run.evaluating(trainer),
            left_out.resharding(),
            replicas_alike(given, found, sharded, resolve(group)),
            in_lockstep(evaluator, loader, sharded, group) if sharded.models else nullcontext(),
            watching_first_step(evaluator, hidden) if is_blind else nullcontext(),
            evaluator.add_event_handler(Events.GET_BATCH_COMPLETED, look_at_first_batch),
            evaluator.add_event_handler(Events.ITERATION_COMPLETED, listen),
        ):
            # The engine refuses data whose length is 0, but takes an iterator that turns out empty.
            _run(evaluator, chain(loader) if internals.length_of(evaluator, loader) == 0 else loader)
        gather = channel.gather if trainer is None else partial(gather_at_event, trainer.engine, channel)
        by_rank = gather("the end of evaluate", (digests[0] if digests else None, hidden))
    if repeats_count:
        warn_if_all_equal(loader, [digest for digest, _ in by_rank])
    warn_of_hidden_drift([outlines for _, outlines in by_rank])
    return dict(evaluator.state.metrics)


def named_models(model: Any) -> dict[str, Module]:
    if isinstance(model, Iterable) and not isinstance(model, Module | Mapping | str):
        model = list(model)
    named = {f"model={spell(keys)}": each for keys, each in leaves(model) if each is not None}
    for each in named.values():
        if not isinstance(each, Module):
            raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, got {each!r}")
    return named


def _has_tensors(model: Module) -> bool:
    """A loss function has none."""
    return next(chain(Module.parameters(model), Module.buffers(model)), None) is not None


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
    internals.forget_position(evaluator)
