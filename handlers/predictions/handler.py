"""The handler: its events, and the way from a step's output to the table."""

import os
import warnings
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from ignite.engine import Engine, Events

from ...common.columns import Column, check_column
from ...distributed.data.positions import latest_positions
from ...distributed.data.repeats import current_repeats
from ...distributed.discovery import GroupLike, channel_of, is_local, running_backend
from ...distributed.exchange.channel import Channel
from ...distributed.exchange.long_work import long_work
from ..engine.run import ChecksBeforeTraining, DropsRepeats, Run
from .destination import Destination
from .merging import merged_over_ranks
from .numbering import Numbering
from .passes import PassWatch
from .repeats import RepeatFilter
from .rows import INDEX, Rows, is_text
from .schema import ColumnType, Schema, common_schema, conformed, no_rows, without_rows
from .shards import Shard, is_outside_mesh, without_dtensors
from .spool import Spool
from .values import as_array, label, read_columns, with_one_length

Table = dict[str, Any]


class Predictions(ChecksBeforeTraining, DropsRepeats):
    """Collects a table with one row for each sample, from all ranks, in the order of the data set.

    With `eval_loader` the table is the same at any world size. Its first column, ``index``, is each sample's
    position in the data set. With another loader on several ranks, or with a step that drops or reorders
    samples, give a column named "index" yourself. The reference page "Handler rules" has the details of
    columns, the index, the file formats and unfinished evaluations.

    Attach it on every rank. In a loop of your own, call `update` with each batch and then `compute`.

    Example:
        >>> evaluator = Engine(lambda engine, words: {"word": words})
        >>> predictions = Predictions({"word": "word", "letters": lambda out: [*map(len, out["word"])]})
        >>> predictions.attach(evaluator)
        >>> state = evaluator.run([["in", "step"], ["again"]])
        >>> predictions.table
        {'index': array([0, 1, 2]), 'word': ['in', 'step', 'again'], 'letters': array([2, 4, 5])}

    Args:
        columns: For each column's name, where its values come from: a key of a dict output, an index into a
            tuple, or a function of the output. Each gives a number, a string or an array of numbers for each
            sample, or a dict of such columns. A key also reads MONAI's list with a dict for each sample.
            Values are copied to the host at each step, which waits for the device.
        path: A file or fsspec URL that ends in .csv, .jsonl or .parquet. Rank 0 replaces it after each
            evaluation, and no rank holds all the rows in memory. Without a path, the rows are in `table`.
        group: The ranks whose samples make up the table, by default all.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        path: str | os.PathLike[str] | None = None,
        *,
        group: GroupLike = None,
    ) -> None:
        if not isinstance(columns, Mapping) or not all(isinstance(name, str) for name in columns):
            raise TypeError(f"columns must be a dict of names and columns, got {columns!r:.80}")
        if not columns:
            raise ValueError("columns must have at least one column")
        self._columns = {name: check_column(label(name), column) for name, column in columns.items()}
        self._destination = None if path is None else Destination(path)
        self._group = group
        self._tag = f"Predictions({list(columns)}{'' if path is None else ', path'})"
        self.reset()

    def attach(self, engine: Engine) -> None:
        """Collects the outputs of ``engine``. Each epoch, and so each evaluation, makes a new table."""
        if Run.of(engine).engine.has_event_handler(self._step_completed):
            raise ValueError("This Predictions is attached to that engine already")
        watch = PassWatch(engine)
        engine.add_event_handler(Events.EPOCH_STARTED, self._epoch_started)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step_completed, watch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._epoch_completed, watch)
        engine.add_event_handler(Events.TERMINATE, self._terminated, watch)
        self._wants_check = self._destination is not None

    @property
    def table(self) -> Table:
        """The latest table on every rank, as a dict of columns that ``pandas.DataFrame`` takes.

        A column of numbers is a NumPy array, and one of strings or vectors is a list.

        Raises:
            RuntimeError: If the handler has a ``path``, or the last evaluation did not reach its end.
        """
        if self._destination is not None:
            raise RuntimeError(f"With a path Predictions keeps no table. Read {self._destination.name}.")
        if self._table is None:
            raise RuntimeError(
                "Predictions has no table, since no evaluation has ended or the last was cut short. "
                "For the rows so far, call compute() on all ranks."
            )
        return self._table

    def reset(self) -> None:
        """Forgets all rows. The file stays."""
        self._spool, self._numbering = Spool(on_disk=self._destination is not None), Numbering()
        self._table: Table | None = None
        self._outer_batch: range | None = None
        self._is_prepared = False

    def update(self, output: Any) -> None:
        """Adds the rows of a batch, without waiting for other ranks. If it raises, nothing has changed."""
        self._add(output, is_whole_batch=False)

    def compute(self) -> Table | None:
        """Writes the file, or without a path returns the table. Every rank must call it. The rows stay."""
        channel = channel_of(self._group)
        repeats, is_contested = RepeatFilter(channel.size), False
        with long_work("collecting predictions"), channel.guard(self._tag):
            self._prepare()
            self._numbering.check_batch_is_whole()
            schema = self._agree_on_schema(channel)
            own = (conformed(rows, schema) for rows in self._spool.sorted())
            blocks = repeats(merged_over_ranks(own, channel, f"the rows of {self._tag}"))
            if self._destination is None:
                self._table = _as_table(schema, blocks)
            elif channel.rank == 0:
                is_contested = self._destination.write(schema, blocks)
            else:
                for _ in blocks:
                    pass
            channel.gather(f"the end of {self._tag}")
        _warn(repeats.doubt)
        if is_contested and is_local(self._group) and (job := running_backend()) and job.size > 1:
            _warn(
                "Several ranks write their own Predictions to one path, so the file keeps the rows of only "
                "one. Give each rank a path of its own, or leave out group=local()."
            )
        return self._table

    def _add(self, output: Any, is_whole_batch: bool) -> None:
        if current_repeats().is_here:
            return
        self._prepare()
        batch = None if (latest := latest_positions()) is self._outer_batch else latest
        if is_outside_mesh(found := read_columns(self._columns, output)):
            return
        found, shard = without_dtensors(found, self._group)
        arrays = {name: as_array(name, values) for name, values in found.items()}
        if shard is not None:
            arrays = {name: shard.of(values) for name, values in arrays.items()}
        arrays = with_one_length(arrays, None if batch is None else len(batch))
        if not (count := len(next(iter(arrays.values())))):
            return

        if INDEX in self._columns:
            index, numbering = _checked_index(arrays.get(INDEX)), self._numbering
        else:
            index, numbering = self._next_indices(count, batch, shard)
        if is_whole_batch:
            numbering.check_batch_is_whole()
        self._spool.add(Rows({INDEX: index} | arrays))
        self._numbering, self._table = numbering, None

    def _next_indices(
        self, count: int, batch: range | None, shard: Shard | None
    ) -> tuple[np.ndarray, Numbering]:
        if batch is None:
            return self._numbering.by_count(count, channel_of(self._group).size)
        return self._numbering.by_position(count, batch, batch if shard is None else shard.of(batch))

    def _agree_on_schema(self, channel: Channel) -> Schema:
        by_rank = channel.gather(self._tag, self._spool.schema)
        schemas = ({name: ColumnType(*kind) for name, kind in each.items()} for each in by_rank)
        return reduce(common_schema, schemas) or without_rows(self._columns)

    def _prepare(self) -> None:
        if self._destination is not None and not self._is_prepared and channel_of(self._group).rank == 0:
            self._destination.prepare()
        self._is_prepared = True

    def _check_before_training(self) -> None:
        channel = channel_of(self._group)
        with channel.guard(self._tag):
            self._prepare()
        channel.gather(f"the check of {self._tag}")

    def _epoch_started(self, engine: Engine) -> None:
        self.reset()
        # Some other loop's pass may be under way, whose positions say nothing of this engine's data.
        self._outer_batch = latest_positions()
        with channel_of(self._group).guard(self._tag):
            self._prepare()

    def _step_completed(self, engine: Engine, watch: PassWatch) -> None:
        with channel_of(self._group).guard(self._tag):
            self._add(engine.state.output, is_whole_batch=True)
        watch.count_step()

    def _epoch_completed(self, engine: Engine, watch: PassWatch) -> None:
        doubt = self._numbering.doubt(engine.state.dataloader, watch.steps)
        with channel_of(self._group).guard(self._tag):
            fault = watch.end_epoch(engine, is_counting_rows=self._numbering.counted > 0)
        self.compute()
        _warn(doubt)
        _warn(fault)

    def _terminated(self, engine: Engine, watch: PassWatch) -> None:
        if watch.steps:
            _warn(
                "The run was terminated before its epoch ended, so Predictions has made no table or file of "
                "it. To keep the rows so far, call terminate_epoch() instead, or now compute() on all ranks."
            )


def _checked_index(values: np.ndarray | None) -> np.ndarray:
    if values is None or values.ndim > 1 or values.dtype.kind not in "iuO":
        got = "a dict" if values is None else ColumnType(values.dtype.name, values.shape[1:])
        raise TypeError(f"{label(INDEX)} must have one integer or string for each sample, got {got}")
    return values


def _as_table(schema: Schema, blocks: Iterator[Rows]) -> Table:
    """pandas takes no column of several dimensions."""
    columns = Rows.joined([no_rows(schema), *blocks]).columns
    return {name: list(each) if is_text(each) or each.ndim > 1 else each for name, each in columns.items()}


def _warn(text: str | None) -> None:
    if text is not None:
        warnings.warn(text, stacklevel=1)
