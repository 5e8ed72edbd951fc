"""One checkpoint, from its snapshot to the removal of the files that it replaces."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from ...distributed.errors import describe_error
from ...distributed.exchange.long_work import long_work
from ..engine.stopping import logger
from . import payload
from .host_copy import Buffers
from .resume.record import find_nan_in_record
from .retention import state_of
from .series import Series
from .snapshot import SaveRequest, Snapshot, take_snapshot
from .stores.base import Contents
from .stores.sharded import Draft, NanInPartError

# A network file system may list a folder as it was a minute ago.
_SECONDS_UNTIL_SEEN = 120.0
# For the other ranks' parts, after an exception.
_SECONDS_OF_GRACE = 10.0
_THREAD_NAME = "instep-checkpoint"


class Saving:
    """Every rank builds it, and then calls `finish`. With ``buffers``, a thread does the work meanwhile.

    The work has two stages. Each rank checks its part for NaN, and writes it if the save is sharded. Then
    the writer commits. Neither stage communicates. The commit follows those of the ``earlier`` saves, and
    fails if one of them has.
    """

    @long_work("saving a checkpoint")
    def __init__(
        self,
        series: Series,
        save: SaveRequest,
        serial: int,
        buffers: Buffers | None,
        earlier: Sequence["Saving"],
    ) -> None:
        self._earlier = earlier
        self.series, self._save = series, replace(save, objects=payload.pinned(save.objects))
        self._item = series.item(save.step, save.score)
        self._before = series.kept.items
        self._staying, self._going = series.retention.split(self._before, self._item)
        self._label = series.label(serial, save.step, save.score, save.job)
        self._part: Future[str | None] = Future()
        self._commit: Future[list[str]] = Future()
        self._draft: Draft | None = None
        self._thread: threading.Thread | None = None
        channel = series.channel
        with channel.guard(series.tag):
            self._snapshot = take_snapshot(series, self._save, buffers)
            # No file may change until every rank is known to have got this far.
            channel.gather(series.tag)
            if self._snapshot.is_sharded:
                self._draft = series.store_for_shards().draft(self._label, channel, series.writer, series.tag)
            if buffers is not None:
                self._start_thread()

    @property
    def will_be_last(self) -> bool:
        """Whether it is to be the newest file, or the best."""
        return self._staying[-1] is self._item

    def progress(self) -> tuple[bool, bool, bool]:
        """Whether this rank's part is done, whether it failed or had NaN, and whether the thread ended."""
        is_done = self._part.done()
        return is_done, is_done and self._has_failed, not (self._thread and self._thread.is_alive())

    @long_work("saving a checkpoint")
    def finish(self) -> bool:
        """Returns whether the checkpoint was written, and raises on all ranks if that failed."""
        series, texts = self.series, []
        try:
            with series.channel.guard(series.tag):
                if nan := self._finish_parts():
                    texts = [f"Checkpoint does not save {self._label.filename}: there is NaN in {nan}"]
                else:
                    texts = series.from_writer(self._finish_commit() if series.is_writer else None)
        finally:
            self._let_go()
        if not nan:
            # Unless the user has reset or loaded the list meanwhile.
            if series.kept.items is self._before:
                series.kept.items = self._staying
            series.kept.serial = self._label.serial
        for text in texts:
            warnings.warn(text, stacklevel=1)
        return not nan

    @long_work("saving a checkpoint")
    def wait_alone(self) -> None:
        """After an exception, when the other ranks cannot be asked. `finish` may still follow."""
        if self._thread is not None and self._thread.is_alive():
            message = "Checkpoint waits for the write of %s, which is lost if a launcher ends this rank first"
            logger.warning(message, self._label.filename)
            self._part.exception()
            self._give_up_in(_SECONDS_OF_GRACE)
            self._thread.join()

    def _start_thread(self) -> None:
        def work() -> None:
            _run(self._check_and_write_part, self._part)
            if self.series.is_writer and not self._has_failed:
                _run(self._write_and_remove, self._commit)
            self._log_failure()

        self._thread = threading.Thread(target=work, name=_THREAD_NAME)
        self._thread.start()

    def _log_failure(self) -> None:
        """At once, since the run may end in a way that never calls `finish`."""
        if (error := self._error) or self._part.result():
            why = describe_error(error) if error else f"there is NaN in {self._part.result()}"
            logger.error("Checkpoint did not save %s: %s", self._label.filename, why)

    @property
    def _error(self) -> BaseException | None:
        """Of a thread that has ended."""
        error = self._part.exception() or (self._commit.exception() if self._commit.done() else None)
        return None if isinstance(error, NanInPartError) else error

    @property
    def _has_failed(self) -> bool:
        return bool(self._part.exception() or self._part.result())

    def _check_and_write_part(self) -> str | None:
        """Returns where there is NaN, if anywhere."""
        if self._snapshot.states is None:
            return None
        place = payload.find_nan(self._save.objects, self._snapshot.own_values())
        if self.series.is_writer:
            place = place or find_nan_in_record(self._snapshot.record)
        if self._draft is not None and place:
            self._draft.report_failure(has_nan=True)
        elif self._draft is not None:
            self._draft.write_part(Contents(self._snapshot.states, self._snapshot.record))
        return place

    def _finish_parts(self) -> str | None:
        series = self.series
        if self._thread is None:
            _run(self._check_and_write_part, self._part)
        if not any(series.channel.gather(series.tag, self._has_failed)):
            return None
        if self._draft is not None:
            self._give_up_in(0)
            if self._thread is not None:
                self._thread.join()
            if series.is_writer:
                self._draft.discard()
            series.channel.gather(series.tag)
        return next(filter(None, series.channel.gather(series.tag, self._part.result())))

    def _finish_commit(self) -> list[str]:
        self._give_up_in(_SECONDS_UNTIL_SEEN)
        return self._write_and_remove() if self._thread is None else self._commit.result()

    def _write_and_remove(self) -> list[str]:
        """On the writer. Nothing is removed until the new checkpoint is safe. Returns what to warn of."""
        series, store = self.series, self.series.store
        texts = series.signs_of_other_jobs(self._save.job)
        if store.can_resume and (place := self._snapshot.find_unloadable()):
            texts.append(
                f"The files {series.naming.series} will not resume, or open with weights_only=True, because "
                f"of {place}. Make it plain data, or allow it with torch.serialization.add_safe_globals."
            )
        own_state = state_of(self._staying) if self._save.include_self else None
        contents = Contents(payload.lay_out(self._snapshot.states, own_state), self._snapshot.record)
        if self._draft is None:
            self._wait_for_earlier()
            store.save(contents, self._label, series.metadata(self._item))
        else:
            self._draft.commit(contents, self._label, first=self._wait_for_earlier)
        for old in (each for each in self._going if each.filename not in series.kept.permanent):
            try:
                store.remove(old.filename, series.naming.series)
            except OSError as error:
                texts.append(f"Checkpoint could not remove {old.filename}: {error}")
        return texts

    def _wait_for_earlier(self) -> None:
        for each in self._earlier:
            if each._thread is not None:
                each._thread.join()
            if error := each._error:
                problem = f"A run that resumed from {self._label.filename} would lack {each._label.filename}"
                raise OSError(f"{problem}, which was not saved: {describe_error(error)}")

    def _give_up_in(self, seconds: float) -> None:
        if self._draft is not None:
            self._draft.give_up_in(seconds)

    def _let_go(self) -> None:
        """After an error of the exchange too, no thread may go on reading the buffers."""
        if self._thread is not None:
            self._give_up_in(0)
            self._thread.join()
        if self._draft is not None:
            self._draft.release()
        self._snapshot, self._earlier = Snapshot(), ()


def _wait_for_all_writes() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD_NAME:
            logger.warning("The process ends once Checkpoint has finished a background save")
            thread.join()


# Python waits for threads too, but only after it has shut down the executors that remote drivers need.
threading._register_atexit(_wait_for_all_writes)  # pyright: ignore[reportAttributeAccessIssue]


def _run(work: Callable[[], Any], outcome: "Future[Any]") -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
        if not isinstance(error, Exception):
            raise
