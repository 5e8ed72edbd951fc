"""Files behind fsspec URLs. Every failure is an OSError with an errno, and holds no credentials."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import IO, Any, cast

from .streams import RangeStream
from .urls import file_system, protocols_of, reporting_failures

# They have no folders, and an object appears only once its upload is completed.
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs")
# The most that one request carries. S3 takes 10,000 of them for an object.
_REQUEST_BYTES = 1 << 24
# What is read ahead, and what a driver is handed at a time.
_SLICE_BYTES = 1 << 18


def is_object_store(url: str) -> bool:
    return protocols_of(url)[-1] in _OBJECT_STORES


def entries(url: str) -> dict[str, bool]:
    """Whether each name in the folder is that of a folder. Empty if it is missing."""
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        found = {each["name"].strip("/"): each["type"] for each in system.ls(path, detail=True)}
        # A console marks a folder with an empty object of the same name.
        found.pop(path.strip("/"), None)
        return {name.rpartition("/")[2]: kind == "directory" for name, kind in found.items()}
    return {}


def is_folder(url: str) -> bool:
    # fsspec's isdir answers False for any failure.
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        return system.info(path)["type"] == "directory"
    return False


def modified(url: str) -> float:
    """0 where the driver cannot tell."""
    with _reaching(url) as (system, path), suppress(NotImplementedError):
        return system.modified(path).timestamp()
    return 0


def make_folder(url: str) -> None:
    # There it would make a bucket, out of a typing error too.
    if not is_object_store(url):
        with _reaching(url) as (system, path):
            system.makedirs(path, exist_ok=True)


def remove_folder_if_empty(url: str) -> None:
    with suppress(OSError):
        if not is_object_store(url) and not entries(url):
            with _reaching(url) as (system, path):
                system.rmdir(path)


def remove(url: str) -> None:
    with suppress(FileNotFoundError), _reaching(url) as (system, path):
        system.rm_file(path)


def download(url: str) -> IO[bytes]:
    """A seekable stream. The end of its ``with`` raises any failure that it met."""
    with _reaching(url) as (system, path):
        # The drivers read up to 50 MiB ahead, which is much for one label.
        file = system.open(path, "rb", **({"cache_type": "none"} if is_object_store(url) else {}))
        if isinstance(file, io.BytesIO):
            # memory:// gives all readers one file, with one position.
            return io.BytesIO(file.getvalue())
        file.seek(0, io.SEEK_END)
        size = file.tell()

    def request(start: int, count: int) -> bytes:
        with reporting_failures(url):
            file.seek(start)
            return file.read(count)

    # Readers of a zip file make many small reads, back and forth.
    @lru_cache(maxsize=4)
    def small_block(index: int) -> memoryview:
        return memoryview(request(index * _SLICE_BYTES, _SLICE_BYTES))

    def fetch(start: int, count: int) -> bytes | memoryview:
        if count >= _SLICE_BYTES:
            return request(start, min(count, _REQUEST_BYTES))
        index, offset = divmod(start, _SLICE_BYTES)
        return small_block(index)[offset : offset + count]

    def close() -> None:
        with suppress(Exception):
            file.close()

    return RangeStream(size, fetch, close)


def read_whole(url: str) -> bytes:
    with _reaching(url) as (system, path):
        return system.cat_file(path)


@contextmanager
def uploading(url: str, draft: str) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all. Except on an object store, it is written to ``draft`` first."""
    is_direct = is_object_store(url)
    with _reaching(url if is_direct else draft) as (system, path):
        file = system.open(path, "wb", block_size=_REQUEST_BYTES)
    try:
        yield cast(IO[bytes], _Upload(file, url))
        with reporting_failures(url):
            file.close()
            if not is_direct:
                _move(system, path, file_system(url)[1])
    except BaseException:
        with suppress(Exception):
            if is_direct:
                # Or else fsspec would complete the upload when the file is collected.
                file.closed = True
                file.discard()
            else:
                file.close()
                system.rm_file(path)
        raise


def _move(system: Any, path: str, target: str) -> None:
    import fsspec

    if type(system).mv is fsspec.AbstractFileSystem.mv:
        # It would do the same, but take brackets in a path for a pattern.
        system.cp_file(path, target)
        system.rm_file(path)
    else:
        system.mv(path, target)


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    with reporting_failures(url):
        yield file_system(url)


class _Upload(io.RawIOBase):
    def __init__(self, file: Any, url: str) -> None:
        self._file, self._url, self._position = file, url, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        # A driver copies all that it is given, which may be a whole tensor.
        with reporting_failures(self._url):
            for start in range(0, len(view), _SLICE_BYTES):
                self._file.write(view[start : start + _SLICE_BYTES].tobytes())
        self._position += len(view)
        return len(view)
