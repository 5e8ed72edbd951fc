"""A seekable stream over anything that gives bytes by range."""

import errno
import io
from collections.abc import Callable
from typing import Any

Fetch = Callable[[int, int], bytes | memoryview]


class RangeStream(io.BufferedReader):
    """``fetch(start, count)`` gives at least one of those bytes.

    zipfile and torch turn a failed read into a complaint about the file. So once ``fetch`` has failed it is
    not called again, and the end of the stream's ``with`` raises that failure.
    """

    def __init__(self, size: int, fetch: Fetch, on_close: Callable[[], None] = lambda: None) -> None:
        self._ranges = _Ranges(size, fetch, on_close)
        super().__init__(self._ranges)

    def __exit__(self, *details: Any) -> None:
        self.close()
        if self._ranges.failure is not None:
            raise self._ranges.failure from self._ranges.failure.__cause__


class _Ranges(io.RawIOBase):
    def __init__(self, size: int, fetch: Fetch, on_close: Callable[[], None]) -> None:
        self._size, self._fetch, self._on_close, self._position = size, fetch, on_close, 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self.failure is not None:
            raise self.failure
        if (count := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        try:
            if not (data := self._fetch(self._position, count)):
                raise OSError(errno.EIO, "The file became shorter while it was read")
        except BaseException as error:
            self.failure = error
            raise
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        super().close()
        self._on_close()
