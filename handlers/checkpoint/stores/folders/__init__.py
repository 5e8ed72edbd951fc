"""Folders of files, on a disk or behind a URL, under one interface."""

import os

from .....common.urls import parent_and_name, path_or_url
from .base import Folder, temporary_name
from .local import LocalFolder
from .remote import RemoteFolder

__all__ = ["Folder", "folder_at", "split", "temporary_name"]


def folder_at(place: str | os.PathLike[str], atomic: bool = True) -> Folder:
    """``atomic=False`` is for a local folder in which files cannot be renamed."""
    found = path_or_url(place)
    return RemoteFolder(found) if isinstance(found, str) else LocalFolder(found, atomic)


def split(place: str | os.PathLike[str]) -> tuple[Folder, str]:
    """A checkpoint's path or URL, as its folder and its name."""
    found = path_or_url(place)
    parent, name = parent_and_name(found) if isinstance(found, str) else (found.parent, found.name)
    return folder_at(parent), name
