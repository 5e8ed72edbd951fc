"""Locks by which jobs notice each other in a folder.

They never wait, leave no file, and end with their process. Where the system has none, nothing is noticed.
"""

import hashlib
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

if sys.platform != "win32":
    import fcntl

# Linux's struct flock: the kind of lock, where its start counts from, its start, its length and a pid.
_BYTE_LOCK = struct.Struct("hhqqi4x")
_claims: set[int] = set()


def key_of(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


@contextmanager
def claiming(folder: Path, name: str) -> Iterator[bool]:
    """Gives whether another job on this machine claims that series or file too, which need not exist.

    A claim is a shared lock on one byte of the folder.
    """
    with ExitStack() as stack:
        is_contested = False
        if sys.platform == "linux":
            with suppress(OSError):
                _claims.add(descriptor := os.open(folder, os.O_RDONLY))
                stack.callback(_give_up, descriptor)
                byte = (os.SEEK_SET, int(key_of(name)[:15], 16), 1, 0)
                fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _BYTE_LOCK.pack(fcntl.F_RDLCK, *byte))
                obstacle = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _BYTE_LOCK.pack(fcntl.F_WRLCK, *byte))
                is_contested = _BYTE_LOCK.unpack(obstacle)[0] != fcntl.F_UNLCK
        yield is_contested


def mark_in_use(file: IO[bytes]) -> None:
    """Until it is closed. Unlike a claim, this lock reaches other machines, on NFS for one."""
    if sys.platform != "win32":
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_in_use(path: Path) -> bool:
    if sys.platform != "win32":
        with suppress(OSError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    with claiming(path.parent, path.name) as is_claimed:
        return is_claimed


def _give_up(descriptor: int) -> None:
    if descriptor in _claims:
        _claims.remove(descriptor)
        os.close(descriptor)


def _give_up_all() -> None:
    """A loader's worker inherits the claims, and may outlive the run."""
    for descriptor in list(_claims):
        _give_up(descriptor)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_give_up_all)
