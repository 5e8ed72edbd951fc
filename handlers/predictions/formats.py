"""CSV, JSON Lines and Parquet. The text of a row depends on that row alone."""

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


def _write_lines(
    file: IO[bytes], template: str, cells_of: Callable[[np.ndarray], np.ndarray], blocks: Iterable[Rows]
) -> None:
    """``template`` has a %s for each cell of a row. Filling in a block is faster than csv or json."""
    for rows in in_blocks(blocks, _TEXT_BLOCK_BYTES):
        cells = np.hstack([cells_of(values).reshape(len(rows), -1) for values in rows.columns.values()])
        file.write((template * len(rows) % tuple(cells.ravel().tolist())).encode())


def _write_csv(file: IO[bytes], schema: Schema, blocks: Iterable[Rows]) -> None:
    places = ((name, place) for name, kind in schema.items() for place in np.ndindex(kind.shape))
    header = [_csv_string("/".join([name, *map(str, place)])) for name, place in places]
    file.write(f"{','.join(header)}\n".encode())
    _write_lines(file, f"{','.join(['%s'] * len(header))}\n", _csv_cells, blocks)


def _csv_cells(values: np.ndarray) -> np.ndarray:
    return np.array([*map(_csv_string, values)], object) if is_text(values) else values.astype(object)


def _csv_string(text: str) -> str:
    harmless = f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text
    return '"' + harmless.replace('"', '""') + '"'


def _write_json_lines(file: IO[bytes], schema: Schema, blocks: Iterable[Rows]) -> None:
    entries = (
        f"{json.dumps(name).replace('%', '%%')}: {_json_template(kind.shape)}"
        for name, kind in schema.items()
    )
    _write_lines(file, f"{{{', '.join(entries)}}}\n", _json_cells, blocks)


def _json_template(shape: tuple[int, ...]) -> str:
    return f"[{', '.join([_json_template(shape[1:])] * shape[0])}]" if shape else "%s"


def _json_cells(values: np.ndarray) -> np.ndarray:
    if is_text(values):
        # In ASCII, since some readers also end a line at Unicode's separators.
        return np.array([*map(json.dumps, values)], object)
    if values.dtype == bool:
        return np.where(values, "true", "false").astype(object)
    # JSON has no numbers that are not finite. float() and JavaScript's Number() read these strings.
    cells = values.astype(object)
    cells[np.isnan(values)] = '"NaN"'
    cells[np.isposinf(values)] = '"Infinity"'
    cells[np.isneginf(values)] = '"-Infinity"'
    return cells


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
