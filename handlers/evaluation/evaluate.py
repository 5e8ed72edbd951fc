"""Runs an evaluation that ends in the same way on every rank."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch.nn import Module

from ...distributed.data.coverage import (
    first_batch_digest,
    warn_if_all_equal,
    warn_if_miscounting,
    warn_if_split_wider,
)
from ...distributed.discovery import GroupLike, channel_of, is_local, resolve
from ...distributed.models.replicas import has_replicas, replicas_alike
from ...distributed.models.sharded import ShardedModels
from ..engine import internals
from ..engine.lockstep import gather_at_event
from ..engine.run import DropsRepeats, Run
from .models import Models, models_behind, named_models, warn_of_hidden_drift, watching_first_step
from .sharded_steps import in_lockstep


def evaluate(
    evaluator: Engine, loader: Iterable[Any], *, model: Models = None, group: GroupLike = None
) -> dict[str, Any]:
    """Runs an evaluator once over a loader on all ranks, and returns its metrics.

    Every rank must call it. It differs from ``evaluator.run(loader)`` in these ways:

    - A rank may have no batches, and data without a length may change its length between runs.
    - If one rank raises an exception, all ranks do.
    - Every rank evaluates with rank 0's buffers, such as BatchNorm's running statistics, and
      DistributedDataParallel does not communicate meanwhile.
    - A sharded model, such as one from FSDP, needs all its ranks in each forward pass. So a rank that has
      run out of data calls the step on a batch again, and no metric or handler sees that batch.

    It warns once if the loader really repeats or loses samples: a ``DistributedSampler`` or a loader of
    accelerate that pads, ``drop_last``, a sampler with replacement, or a `train_loader`. It also warns if all
    ranks begin with the same batch, unless that batch's samples are all equal. (A plain ``evaluator.run``
    warns of padding only.) Repeated samples get no warning if the evaluator has a `Predictions`, which drops
    them, and has neither a metric nor a handler of yours.

    Example:
        >>> from instep.distributed import eval_loader
        >>> from instep.metrics import Accuracy
        >>> evaluator = Engine(lambda engine, batch: batch)
        >>> Accuracy().attach(evaluator, "accuracy")
        >>> evaluate(evaluator, eval_loader([(1, 1), (0, 1), (0, 0), (1, 1)], batch_size=2))
        {'accuracy': 0.75}

    Args:
        evaluator: The engine to run.
        loader: This rank's batches, usually from `eval_loader`.
        model: A model, or a list or dict of models, whose buffers are copied from rank 0 to all ranks.
            You need not name a model from `parallelize`, nor a DistributedDataParallel or sharded model
            that the evaluator's step refers to, directly or through dicts, lists and attributes. Any other
            model keeps its buffers, and if they differ between ranks, a warning asks for this argument.
            Caches are never copied: buffers that are not persistent, that some rank lacks, or whose shape
            differs between ranks.
        group: The ranks that take part, by default all. Give the loader and the evaluator's metrics the same
            group. It warns if the loader splits its samples among more ranks than this group and each
            metric's have. To score each rank's own share, give ``group=local()`` to the metric only.

    Returns:
        A copy of ``evaluator.state.metrics``.

    Note:
        The search for models goes at most four functions or attributes away from the step, and looks at the
        first 256 entries of a list or dict. Pass a model that lies further away as ``model``. If ``evaluate``
        knows of no model with parameters or buffers, it watches which modules the first step calls, and warns
        if their buffers differ between ranks.
    """
    return evaluate_for(None, evaluator, loader, model, group)


def evaluate_for(
    trainer: Run | None, evaluator: Engine, loader: Iterable[Any], model: Models, group: GroupLike
) -> dict[str, Any]:
    channel = channel_of(group)
    with channel.guard("evaluate"):
        run, given = Run.of(evaluator, "evaluator"), named_models(model)
        repeats_count = run.repeats_count
        warn_if_split_wider(loader, group, _groups_of_results(run))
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


def _groups_of_results(run: Run) -> Iterator[GroupLike]:
    """Those of its metrics and `Predictions`. ignite's own metrics have none, and add up all ranks."""
    for handler in run.handlers:
        if isinstance(handler, Metric | DropsRepeats):
            # A composite's parts hold the samples.
            parts = getattr(handler, "_our_leaves", list)() or [handler]
            yield from (getattr(each, "_group", None) for each in parts)


def _has_tensors(model: Module) -> bool:
    """A loss function has none."""
    return next(chain(Module.parameters(model), Module.buffers(model)), None) is not None


def is_monai_evaluator(evaluator: Engine) -> bool:
    return "global_epoch" in inspect.signature(evaluator.run).parameters


def _run(evaluator: Engine, data: Iterable[Any]) -> None:
    if is_monai_evaluator(evaluator):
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
