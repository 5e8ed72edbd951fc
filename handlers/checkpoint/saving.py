"""One save, from the objects' states to the news that the file exists."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine

from ...distributed.exchange.channel import Channel
from . import payload
from .naming import Naming
from .resume.resumer import capture_run
from .retention import Item, state_of
from .series import Series
from .stores.disk import DiskSaver


@dataclass(frozen=True)
class Save:
    """What is to be saved, and as what. ``step`` and ``score`` are the same on all ranks."""

    objects: Mapping[str, Any]
    trainer: Engine | None
    series: Series
    naming: Naming
    step: float | None
    score: float | None
    include_self: bool

    @property
    def item(self) -> Item:
        return self.series.item(self.naming.filename(self.step, self.score), self.step, self.score)

    def carry_out(self, channel: Channel, tag: str) -> bool:
        """Every rank calls it. Returns whether a file was written, and raises on all if that failed."""
        series, run = self.series, None
        if not series.retention.admits(self.item):
            return False
        with channel.guard(tag):
            states = payload.collect(self.objects, series.writer, channel.rank)
            payload.refuse_sharded(states)
            if self.trainer is not None and isinstance(series.saver, DiskSaver):
                run = capture_run(self.trainer, self.objects, channel, series.writer, tag)
            # No file may change until every rank is known to have got this far.
            channel.gather(tag)
            outcome = self._write(*payload.on_host((states, run))) if channel.rank == series.writer else None
        is_written, warning = channel.gather(tag, outcome)[series.writer]
        if is_written:
            series.note_written(self.item)
        if warning is not None:
            warnings.warn(warning, stacklevel=1)
        return is_written

    def _write(self, states: Mapping[str, Any], run: Any) -> tuple[bool, str | None]:
        if place := payload.find_nan(self.objects, states) or _nan_in_buffers(run):
            return False, f"Checkpoint does not save {self.item.filename}: there is NaN in {place}"
        warning = None
        if isinstance(self.series.saver, DiskSaver) and (place := payload.find_unloadable(states)):
            warning = (
                f"The files {self.naming.series} will not resume, or open with weights_only=True, because "
                f"of {place}. Make it plain data, or allow it with torch.serialization.add_safe_globals."
            )
        own_state = state_of(self.series.retention.split(self.item)[0]) if self.include_self else None
        self.series.write(payload.lay_out(states, own_state), run, self.naming, self.step, self.score)
        return True, warning


def _nan_in_buffers(run: Any) -> str | None:
    for rank, state in enumerate(run["ranks"] if run else []):
        for name, buffer in state["buffers"].items():
            if payload.has_nan(buffer):
                return f"{name} on rank {rank}"
    return None
