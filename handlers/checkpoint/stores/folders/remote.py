"""A folder behind an fsspec URL."""

import errno
import secrets
from contextlib import AbstractContextManager, suppress
from fnmatch import fnmatchcase
from typing import IO

from .....common import remote_files
from .....common.urls import check_url, joined
from .base import Folder, temporary_name


class RemoteFolder(Folder):
    can_rename = False

    def __init__(self, url: str) -> None:
        check_url(url)
        self._url = url

    @property
    def place(self) -> str:
        return self._url

    def locate(self, name: str) -> str:
        return joined(self._url, name)

    def inside(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.locate(name))

    def entries(self) -> dict[str, bool]:
        return remote_files.entries(self._url)

    def exists(self) -> bool:
        return remote_files.is_object_store(self._url) or remote_files.is_folder(self._url)

    def is_folder(self, name: str) -> bool:
        return remote_files.is_folder(self.locate(name))

    def modified(self, name: str) -> float:
        return remote_files.modified(self.locate(name))

    def open(self, name: str) -> IO[bytes]:
        return remote_files.download(self.locate(name))

    def writing(self, name: str, series: str = "") -> AbstractContextManager[IO[bytes]]:
        draft = temporary_name(series, secrets.token_hex(4))
        return remote_files.uploading(self.locate(name), draft=self.locate(draft))

    def try_writing(self, series: str) -> None:
        with self.writing(name := temporary_name(series, secrets.token_hex(4)), series) as file:
            file.write(b"\0")
        with suppress(OSError):
            self.remove(name)

    def remove(self, name: str) -> None:
        remote_files.remove(self.locate(name))

    def remove_drafts(self, series: str) -> None:
        with suppress(OSError):
            for name in self.entries():
                if fnmatchcase(name, temporary_name(series, "*")):
                    self.remove(name)

    def make(self) -> None:
        remote_files.make_folder(self._url)

    def remove_if_empty(self) -> None:
        remote_files.remove_folder_if_empty(self._url)

    def rename(self, name: str, new_name: str) -> None:
        raise OSError(errno.ENOTSUP, f"Nothing in {self} can be renamed in one step")
