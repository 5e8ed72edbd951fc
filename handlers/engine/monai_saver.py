"""MONAI's MetricsSaver inside `RankZero`. It gets the scores of all ranks, but sees only rank 0's batches."""

import warnings
from functools import partial
from typing import Any, NamedTuple

from ignite.engine import Engine, Events

from ...distributed.data.positions import latest_positions
from ...distributed.discovery import GroupLike, channel_of
from .phases import Phase, add_in_phase

_TAG = "the images' names for MetricsSaver"
_CURE_OF_HIDDEN_SAVER = (
    "It sees rank 0's batches alone, unless the other ranks can tell what RankZero's factory builds. Make "
    "that functools.partial(MetricsSaver, ...) with keywords, or in a bundle use `_mode_: callable`."
)


class _Image(NamedTuple):
    start_of_batch: int
    name: str


class ImageNames:
    """Notes on every rank what the saver notes on rank 0, and gathers it at the end of each epoch."""

    def __init__(self, engine: Engine, options: dict[str, Any], group: GroupLike) -> None:
        self._options, self._group = options, group
        self._own: list[_Image] = []
        self.of_all_ranks: list[_Image] = []
        engine.add_event_handler(Events.EPOCH_STARTED, self._forget)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._note_batch)
        add_in_phase(engine, Events.EPOCH_COMPLETED, self._gather, Phase.MEASURE)

    @staticmethod
    def if_needed(engine: Engine, factory: Any, group: GroupLike) -> "ImageNames | None":
        """The other ranks never call the factory, so only a partial tells them what it builds."""
        if isinstance(factory, partial) and is_saver(factory.func) and factory.keywords.get("metric_details"):
            return ImageNames(engine, factory.keywords, group)
        return None

    def _forget(self) -> None:
        self._own, self.of_all_ranks = [], []

    def _note_batch(self, engine: Engine) -> None:
        from monai.data.utils import decollate_batch  # pyright: ignore[reportMissingImports]

        with channel_of(self._group).guard(_TAG):
            transform = self._options.get("batch_transform")
            metas: Any = engine.state.batch if transform is None else transform(engine.state.batch)
            metas = decollate_batch(metas) if isinstance(metas, dict) else metas
            start = positions.start if (positions := latest_positions()) else 0
            self._own += [_Image(start, str(meta.get("filename_or_obj"))) for meta in metas]

    def _gather(self, engine: Engine) -> None:
        if _details_for(self._options["metric_details"], engine):
            by_rank = channel_of(self._group).gather(_TAG, [list(image) for image in self._own])
            self.of_all_ranks = [_Image(*image) for images in by_rank for image in images]


def is_saver(cls: Any) -> bool:
    bases = getattr(cls, "__mro__", ())
    return any(base.__name__ == "MetricsSaver" and base.__module__.startswith("monai.") for base in bases)


def save(saver: Any, engine: Engine, names: ImageNames | None) -> None:
    """Has it write a row for each image of all ranks, in the data set's order if the loader tells that."""
    details = _details_for(saver.metric_details, engine)
    if missing := sorted(set(saver.metric_details or ()) - {"*", *details}):
        warnings.warn(
            f"MetricsSaver writes no rows for {missing}, which keep no details. Those of "
            "instep.metrics.segmentation do, unless they are inside another metric. "
            "For any other, use Predictions with its per_sample.",
            stacklevel=1,
        )
    images = [_Image(0, name) for name in saver._filenames] if names is None else names.of_all_ranks
    if not (details and images):
        saver(engine)
        return
    for metric, scores in details.items():
        if scores.ndim and len(scores) != len(images):
            raise ValueError(
                f"MetricsSaver has {len(images)} names for the {len(scores)} images of {metric!r}. "
                + (_CURE_OF_HIDDEN_SAVER if names is None else "Let its batch_transform give one for each.")
            )
    # Both the names and the scores have come rank after rank.
    order = sorted(range(len(images)), key=lambda row: images[row].start_of_batch)
    by_rank = vars(engine.state)["metric_details"]
    in_order = {metric: scores[order] for metric, scores in details.items() if scores.ndim}
    saver._filenames = [images[row].name for row in order]
    vars(engine.state)["metric_details"] = by_rank | in_order
    try:
        saver(engine)
    finally:
        vars(engine.state)["metric_details"] = by_rank


def _details_for(wanted: Any, engine: Engine) -> dict[str, Any]:
    wanted = [wanted] if isinstance(wanted, str) else wanted or ()
    details = getattr(engine.state, "metric_details", {})
    return {name: scores for name, scores in details.items() if name in wanted or "*" in wanted}
