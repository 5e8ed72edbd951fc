"""Saves a trainer's place in its data, and puts it back or says why that cannot be exact."""

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

from ignite.engine import Engine
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ....common.generators import forked_generators, generator_states
from ....distributed.backends.base import Backend
from ....distributed.data.fingerprints import fingerprint
from ....distributed.data.padding import sampler_of, shuffles
from ....distributed.data.training import TrainLoader, snapshots
from ....distributed.exchange.channel import Channel
from ...engine import internals
from ...engine.data import DataPlace, PlainPass
from ...engine.progress import Progress
from ...engine.run import Run
from .. import payload
from .differences import send_to_writer, unlike_the_writers, unpack

_NO_PLACE: Mapping[str, Any] = {"place": {}, "is_ahead": False, "state": None}


def capture_data(
    trainer: Run, objects: Mapping[str, Any], channel: Channel, writer: int, tag: str
) -> dict[str, Any]:
    """The writer's place, and by rank those that are unlike it. Every rank calls it."""
    own = _own_place(trainer, objects) or _NO_PLACE
    differing = unlike_the_writers({"own": own}, channel, writer, tag)
    return {"writer": own, "by_rank": send_to_writer(differing, channel, writer, tag)}


def _own_place(trainer: Run, objects: Mapping[str, Any]) -> dict[str, Any] | None:
    """A loader with a state of its own gives that too, unless it is in ``objects``."""
    if (progress := trainer.progress) is None or (place := progress.data) is None:
        return None
    data: Any = trainer.engine.state.dataloader
    is_ahead, state = trainer.data_tracker.is_ahead, None
    has_begun = place.plain is not None and place.plain["batches"] > 0
    if has_begun and not is_ahead and _is_stateful_loader(data) and not _is_among(data, objects):
        state = data.state_dict()
    saved = {"place": snapshots.storable(place._asdict()), "is_ahead": is_ahead, "state": state}
    if fault := payload.find_unloadable(saved):
        warnings.warn(
            "The state of the trainer's data is not saved, so a resume will read it again from its start. "
            f"It would not load because of {fault}. Make that plain data, or allow it with "
            "torch.serialization.add_safe_globals.",
            stacklevel=1,
        )
        saved["state"] = None
        for loader in (saved["place"]["train_loader"], *saved["place"]["others"]):
            for key in ("place", "left_at"):
                if loader is not None and loader.get(key) is not None:
                    loader[key]["stream"] = None
    return saved


def rewind_data(
    trainer: Run, progress: Progress, record: Mapping[str, Any], objects: Mapping[str, Any], backend: Backend
) -> None:
    """Makes the next batch the one after the last that was trained on."""
    engine, tracker = trainer.engine, trainer.data_tracker
    is_same_world = len(record["ranks"]) == backend.size
    saved = record["data"]["writer"] if "data" in record else _NO_PLACE
    if "data" in record and is_same_world:
        saved = unpack(record["data"]["by_rank"].get(backend.rank)).get("own", saved)
    place, data = DataPlace(**saved["place"]), engine.state.dataloader
    # Version 1 has the state of a train_loader among the progress, and nothing of any other data.
    place = place._replace(train_loader=place.train_loader or (record["progress"] or {}).get("loader"))
    internals.set_steps_already_done(engine, progress.steps or 0)

    plain, unmet = PlainPass(), place.others
    lacks_swap = place.is_swapped and not tracker.is_swapped(engine)
    # The engine counts itself done as soon as its last epoch has started.
    is_mid_epoch = progress.steps not in (None, engine.state.epoch_length)
    has_steps_left = not engine.should_terminate and (is_mid_epoch or not internals.is_done(engine))
    if lacks_swap:
        unmet = (*unmet, place.train_loader) if place.train_loader else unmet
    elif isinstance(data, TrainLoader):
        _rewind_train_loader(engine, data, place.train_loader, progress)
    elif data is not None and has_steps_left and not internals.winds_its_data_forward(engine):
        # With another epoch length, the progress has been scaled to fit it.
        if place.plain is not None and progress.iteration == record["progress"]["iteration"]:
            plain = PlainPass(**place.plain)
        else:
            plain = _guessed_pass(engine, data, progress)
        if _is_among(data, objects) or saved["state"] is not None:
            _use_own_state(engine, data, plain, saved, is_same_world)
        else:
            plain = _skip_seen(engine, data, plain, progress, backend)
    tracker.go_on(engine, plain, unmet, lacks_swap and has_steps_left)


def _rewind_train_loader(engine: Engine, loader: TrainLoader, state: Any, progress: Progress) -> None:
    if state is not None:
        loader.load_state_dict(state)
    else:
        loader._wind_to(progress.iteration)
    # At once, or a handler's set_epoch or a validation on this loader would come between.
    is_under_way = loader._loaded is not None and not loader._loaded.is_over
    internals.set_batches(engine, iter(loader) if is_under_way else None)


def _guessed_pass(engine: Engine, data: Any, progress: Progress) -> PlainPass:
    length = internals.length_of(engine, data)
    if not length or length == engine.state.epoch_length:
        return PlainPass(progress.steps or 0)
    return PlainPass(progress.iteration % length)


def _use_own_state(
    engine: Engine, data: Any, plain: PlainPass, saved: Mapping[str, Any], is_same_world: bool
) -> None:
    if saved["state"] is not None:
        data.load_state_dict(saved["state"])
        if not is_same_world:
            _warn_inexact(data, "its place was saved on another number of ranks")
    if saved["is_ahead"]:
        _warn_inexact(data, "its state was saved after it had given a batch that no step has trained on")
    if plain.first_digest is not None:
        # Making an iterator may draw from the generators, which are restored afterwards.
        batches = iter(data)
        internals.set_batches(engine, None if plain.is_over else batches)


def _skip_seen(
    engine: Engine, data: Any, plain: PlainPass, progress: Progress, backend: Backend
) -> PlainPass:
    """Loads the batches of the pass so far, under the generators that it began with, and drops them."""
    if isinstance(data, Iterator) and engine.state.epoch_length is not None:
        if progress.iteration:
            _warn_inexact(data, "an iterator that outlasts an epoch is not wound forward")
        return plain
    if plain.batches in (0, internals.length_of(engine, data) or plain.length):
        if progress.iteration:
            _prepare_next_pass(data)
        return PlainPass(length=plain.length)

    generators = None if backend.shares_process else plain.generators
    with forked_generators(generators) if generators else nullcontext():
        batches = iter(data)
        digest, before = fingerprint(next(batches, None)), generator_states()
        deque(islice(batches, plain.batches - 1), maxlen=0)
        has_drawn = _have_moved(before) and not backend.shares_process
    internals.set_batches(engine, batches)
    if plain.first_digest is None and shuffles(data):
        _warn_inexact(data, "it shuffles anew")
    elif plain.first_digest not in (None, digest):
        _warn_inexact(data, "its pass does not begin with the batch that it began with before")
    elif has_drawn and isinstance(getattr(data, "dataset", data), IterableDataset):
        _warn_inexact(data, "its stream draws from the same generators as the step")
    return plain


def _prepare_next_pass(data: Any) -> None:
    if not isinstance(data, DataLoader):
        return
    if shuffles(data) and sampler_of(data).generator is not None:
        _warn_inexact(data, "the generator that it shuffles with starts afresh")
    elif data.persistent_workers:
        # Workers that are already running make no draw as a pass begins.
        iter(data)
        if not isinstance(data.dataset, IterableDataset) and _draws_as_it_loads(data.dataset):
            _warn_inexact(data, "the generators of its persistent workers start afresh")


def _warn_inexact(data: Any, cause: str) -> None:
    warnings.warn(
        f"The trainer's {type(data).__name__} cannot resume exactly, since {cause}. So this run's batches "
        "may differ from those of an undisturbed one. instep.distributed.train_loader resumes exactly.",
        stacklevel=1,
    )


def _is_stateful_loader(data: Any) -> bool:
    """A bare data set is skipped through: some begin every later pass at a state that they have loaded."""
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict") and not isinstance(data, Dataset)


def _is_among(data: Any, objects: Mapping[str, Any]) -> bool:
    """It, or the stream that it reads in this process."""
    dataset = getattr(data, "dataset", None)
    stream = dataset if isinstance(dataset, IterableDataset) and not getattr(data, "num_workers", 0) else data
    return any(each is data or each is stream for _, each in payload.objects_in(objects))


def _draws_as_it_loads(dataset: Any) -> bool:
    before = generator_states()
    with forked_generators(before):
        dataset[0]
        return _have_moved(before)


def _have_moved(before: Mapping[str, Any]) -> bool:
    now = generator_states()
    return not now["torch"].equal(before["torch"]) or any(
        now[name] != before[name] for name in ("numpy", "python")
    )
