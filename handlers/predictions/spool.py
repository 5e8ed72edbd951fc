"""Holds one rank's rows until the end, and gives them back sorted: an external merge sort."""

import io
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import torch

from ...distributed.exchange import wire
from .merging import merged
from .rows import Rows, in_blocks
from .schema import Schema, common_schema, schema_of

_BUFFER_BYTES = 1 << 22
_BLOCK_BYTES = 1 << 16

_Run = list[range]
"""Where in the file the blocks of a sorted stretch of rows are."""


class Spool:
    """With ``on_disk``, what does not fit in its buffer goes to a temporary file that has no name."""

    def __init__(self, on_disk: bool) -> None:
        self.schema: Schema = {}
        self._on_disk = on_disk
        self._buffer: list[Rows] = []
        self._buffer_bytes = 0
        self._file: IO[bytes] | None = None
        self._runs: list[_Run] = []
        self._last_index: Any = None

    def add(self, rows: Rows) -> None:
        """If it raises, nothing has changed."""
        schema = common_schema(self.schema, schema_of(rows))
        if self._buffer_bytes >= _BUFFER_BYTES:
            self._spill()
        self._buffer.append(rows)
        self._buffer_bytes += rows.bytes_held()
        self.schema = schema

    def sorted(self) -> Iterator[Rows]:
        streams = [self._read(run) for run in self._runs]
        return merged([*streams, iter([Rows.joined(self._buffer).sorted()] if self._buffer else [])])

    def _spill(self) -> None:
        rows = Rows.joined(self._buffer).sorted()
        try:
            run = [self._write(block) for block in in_blocks([rows], _BLOCK_BYTES)]
        except OSError as error:
            raise OSError(
                error.errno,
                f"Predictions cannot keep its rows in a temporary file ({error.strerror}). Set TMPDIR to a "
                "folder with room for them.",
            ) from error
        # Rows that arrive in order make one run, so reading them back takes one block of memory.
        if self._runs and self._last_index <= rows.index[0]:
            self._runs[-1] += run
        else:
            self._runs.append(run)
        self._buffer, self._buffer_bytes, self._last_index = [], 0, rows.index[-1]

    def _write(self, block: Rows) -> range:
        file = self._opened()
        start = file.seek(0, io.SEEK_END)
        file.write(wire.encode(block.packed()))
        file.flush()
        return range(start, file.tell())

    def _read(self, run: _Run) -> Iterator[Rows]:
        file = self._opened()
        for place in run:
            file.seek(place.start)
            yield Rows.unpacked(wire.decode(file.read(len(place)), torch.device("cpu")))

    def _opened(self) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile() if self._on_disk else io.BytesIO()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        return self._file
