"""Notices an epoch that is not one pass over the data, so that rows are missing or come twice."""

from ignite.engine import Engine, Events

from ..engine import internals

_USE_EVALUATE = "Run the evaluator with evaluate(), which finds the length anew."


class PassWatch:
    """Follows one engine. An engine keeps the length that it has found for a stream, even for another one."""

    def __init__(self, engine: Engine) -> None:
        self.steps = 0
        self._found_length: int | None = None
        self._had_length = self._ran_out = self._has_wrapped = False
        engine.add_event_handler(Events.EPOCH_STARTED, self._epoch_started)
        engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, self._data_ran_out)

    def count_step(self) -> None:
        self.steps += 1
        self._has_wrapped = self._ran_out

    def end_epoch(self, engine: Engine, is_counting_rows: bool) -> str | None:
        """The warning, if one is due. Rows that have an index of their own may come twice."""
        steps, self.steps, length = self.steps, 0, engine.state.epoch_length
        if not self._had_length:
            self._found_length = length
        if self._has_wrapped and is_counting_rows:
            return (
                f"Predictions has samples twice, since the data began again within the epoch's {length} "
                f"steps. {_USE_EVALUATE}"
            )
        if engine.should_terminate_single_epoch:
            return None
        if steps != length:
            return (
                f"Predictions lacks rows, since it saw only {steps} of this epoch's steps. Was the run "
                "resumed, or an exception handled? Run the whole epoch again."
            )
        if self._had_length and length == self._found_length and not self._ran_out and _has_more(engine):
            return (
                f"Predictions lacks rows, since the engine stopped after {length} steps, the length of the "
                f"data in its last run. {_USE_EVALUATE}"
            )
        return None

    def _epoch_started(self, engine: Engine) -> None:
        self.steps, self._had_length = 0, engine.state.epoch_length is not None
        self._ran_out = self._has_wrapped = False

    def _data_ran_out(self, engine: Engine) -> None:
        # Before the first step it is the pass of the epoch before that ends.
        self._ran_out = self.steps > 0


def _has_more(engine: Engine) -> bool:
    """Asking takes a batch, so only a stream is asked, and only if no further epoch needs that batch."""
    data, batches = engine.state.dataloader, internals.batches_of(engine)
    if data is None or batches is None or engine.state.max_epochs != 1:
        return False
    return internals.length_of(engine, data) is None and next(batches, batches) is not batches
