"""CSV, JSON Lines and Parquet. The text of a row depends on that row alone."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from ...common.optional import require
from .rows import Rows, in_blocks, is_text
from .schema import Schema, no_rows

Writer = Callable[[IO[bytes], Schema, Iterable[Rows]], None]

# As Python's objects and as text, values take many times their size.
_TEXT_BLOCK_BYTES = 1 << 17
_ROW_GROUP_BYTES = 1 << 23
# Some spreadsheets skip spaces, or accept full-width signs. An apostrophe gets one too, so it can be undone.
_NEEDS_APOSTROPHE = re.compile(r"['\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def writer_for(file_name: str) -> Writer:
    writers = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
    writer = next((each for ending, each in writers.items() if file_name.lower().endswith(ending)), None)
    if writer is None:
        raise ValueError(f"path must end in one of {', '.join(writers)}, got {file_name!r}")
    if writer is _write_parquet:
        _pyarrow()
    return writer


def _write_csv(file: IO[bytes], schema: Schema, blocks: Iterable[Rows]) -> None:
    def write(lines: Iterable[Iterable[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(lines)
        file.write(text.getvalue().encode())

    write([map(_harmless, _csv_header(schema))])
    for rows in in_blocks(blocks, _TEXT_BLOCK_BYTES):
        write(np.hstack([_csv_cells(values) for values in rows.columns.values()]).tolist())


def _csv_header(schema: Schema) -> list[str]:
    places = ((name, place) for name, kind in schema.items() for place in np.ndindex(kind.shape))
    return ["/".join([name, *map(str, place)]) for name, place in places]


def _csv_cells(values: np.ndarray) -> np.ndarray:
    cells = np.array([*map(_harmless, values)], object) if is_text(values) else values.astype(object)
    return cells.reshape(len(cells), cells.size // len(cells))


def _harmless(text: str) -> str:
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text


def _write_json_lines(file: IO[bytes], schema: Schema, blocks: Iterable[Rows]) -> None:
    # In ASCII, since some readers also end a line at Unicode's separators.
    encode = json.JSONEncoder(allow_nan=False).encode
    for rows in in_blocks(blocks, _TEXT_BLOCK_BYTES):
        samples = zip(*map(_json_values, rows.columns.values()), strict=True)
        file.write("".join(f"{encode(dict(zip(schema, each, strict=True)))}\n" for each in samples).encode())


def _json_values(values: np.ndarray) -> list[Any]:
    """JSON has no numbers that are not finite. ``float`` and JavaScript's ``Number`` read these strings."""
    if values.dtype.kind != "f" or np.isfinite(values).all():
        return values.tolist()
    spelled = values.astype(object)
    spelled[np.isnan(values)] = "NaN"
    spelled[np.isposinf(values)] = "Infinity"
    spelled[np.isneginf(values)] = "-Infinity"
    return spelled.tolist()


def _write_parquet(file: IO[bytes], schema: Schema, blocks: Iterable[Rows]) -> None:
    arrow, parquet = _pyarrow()

    def array(values: np.ndarray) -> Any:
        if values.ndim == 1:
            return arrow.array(values, arrow.string() if is_text(values) else None)
        count, length, *inner = values.shape
        offsets = arrow.array(np.arange(count + 1) * length, arrow.int32())
        return arrow.ListArray.from_arrays(offsets, array(values.reshape(count * length, *inner)))

    def table(rows: Rows) -> Any:
        return arrow.table({name: array(values) for name, values in rows.columns.items()})

    with parquet.ParquetWriter(file, table(no_rows(schema)).schema) as writer:
        for rows in in_blocks(blocks, _ROW_GROUP_BYTES):
            writer.write_table(table(rows))


def _pyarrow() -> list[Any]:
    return [
        require(module, feature="A Parquet file of Predictions", install="pip install 'instep[parquet]'")
        for module in ("pyarrow", "pyarrow.parquet")
    ]
