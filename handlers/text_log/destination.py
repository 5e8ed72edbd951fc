"""Where the lines go."""

import io
import os
import sys
import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from ...common.urls import path_or_url, redacted
from ..engine.text import above_progress_bars


class Destination:
    """A stream, a file, or standard output. A failed write is a warning, and never an error."""

    def __init__(self, file: Any) -> None:
        if isinstance(file, str | os.PathLike):
            if isinstance(place := path_or_url(file), str):
                raise ValueError(f"TextLog cannot append to {redacted(place)}. Pass a local path.")
            file = place.resolve()
        elif file is not None and (
            not hasattr(file, "write") or isinstance(file, io.RawIOBase | io.BufferedIOBase)
        ):
            raise TypeError(f"file must be a text stream, a path or None, got {file!r}")
        self._file = file
        self._has_warned = False

    @property
    def key(self) -> Hashable:
        """Equal for two that lead to the same place."""
        if isinstance(self._file, Path):
            return self._file
        return None if self._file is None or self._file is sys.stdout else id(self._file)

    def write(self, lines: Sequence[str]) -> None:
        text = "".join(f"{line}\n" for line in lines)
        try:
            if isinstance(self._file, Path):
                _append(self._file, text)
            elif (stream := sys.stdout if self._file is None else self._file) is not None:
                _print(stream, text)
        # A stream that is closed raises ValueError.
        except (OSError, ValueError) as error:
            if not self._has_warned:
                self._has_warned = True
                warnings.warn(
                    f"TextLog cannot write: {error}. "
                    "The run goes on, and is logged again once writing works.",
                    stacklevel=1,
                )


def _append(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def _print(stream: Any, text: str) -> None:
    if encoding := getattr(stream, "encoding", None):
        text = text.encode(encoding, "backslashreplace").decode(encoding)
    with above_progress_bars(stream):
        stream.write(text)
        if hasattr(stream, "flush"):
            stream.flush()
