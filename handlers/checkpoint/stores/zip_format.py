"""A checkpoint file: what ``torch.save`` writes, which is a zip file, with two more members.

``torch.load`` passes over them. ``instep/label.json`` says whose file it is, and ``instep/run.pt`` holds
what an exact resume needs besides the payload.
"""

import errno
import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import torch

from .base import Contents, DamagedFileError, Label

VERSION = 2
_LABEL, _RECORD = "instep/label.json", "instep/run.pt"
_READ_BYTES = 1 << 22
_FOLDER_ATTRIBUTE = 0x10
# torch's format before the zip file begins with this pickled number.
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def write(
    file: IO[bytes], payload: Any, label: Label | None, record: Any, options: Mapping[str, Any]
) -> None:
    """``file`` must be open for reading too. ``options`` are those of ``torch.save``."""
    try:
        with _checksums():
            torch.save(payload, file, **options)
    except RuntimeError as error:
        # After a refused write torch fails to close the archive, and that error hides the cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    if label is not None:
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(_member(archive, _LABEL), json.dumps({"version": VERSION, **asdict(label)}))
            if record is not None:
                torch.save(record, buffer := io.BytesIO())
                archive.writestr(_member(archive, _RECORD), buffer.getvalue())


def read_label(path: Path) -> Label | None:
    """None for a file that ignite or plain ``torch.save`` wrote."""
    with open(path, "rb") as file, _blaming(path):
        text = _read_member(file, _LABEL)
    if text is None:
        return None
    fields = json.loads(text)
    if (version := fields.pop("version")) not in range(1, VERSION + 1):
        raise ValueError(f"{path} has format version {version}. Upgrade instep to use it.")
    return Label(**fields)


def verify(path: Path) -> None:
    """Raises `DamagedFileError` unless every checksum is right, which ``torch.load`` does not look at."""
    with open(path, "rb") as file, _blaming(path):
        if _is_legacy(file):
            return
        with _open_archive(file) as archive:
            # No checksum covers this bit, and for a member that has it torch gives unset memory.
            if any(each.file_size and each.external_attr & _FOLDER_ATTRIBUTE for each in archive.infolist()):
                raise ValueError("a member is marked as a folder")
            # torch can be told to leave its checksums out, and then writes 0.
            for member in (each for each in archive.infolist() if each.CRC):
                with archive.open(member) as content:
                    while content.read(_READ_BYTES):
                        pass
        # torch reads the zip file's directory more strictly than Python does.
        file.seek(0)
        reader: Any = torch._C.PyTorchFileReader(file)
        for name in reader.get_all_records():
            reader.get_record_offset(name)


def read_payload(file: IO[bytes], path: Path) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "holds more than tensors and plain data, or was saved with a newer pickle_protocol"
        raise pickle.UnpicklingError(f"{path} {problem}. {error}") from None


def read(file: IO[bytes], path: Path) -> Contents:
    payload, record = read_payload(file, path), _read_member(file, _RECORD)
    return Contents(payload, None if record is None else read_payload(io.BytesIO(record), path))


def _read_member(file: IO[bytes], name: str) -> bytes | None:
    if _is_legacy(file):
        return None
    with _open_archive(file) as archive:
        return archive.read(_member(archive, name)) if _member(archive, name) in archive.namelist() else None


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    # In a file that has lost its end, Python finds the directory of the record, which is a zip file too.
    if min((each.header_offset for each in archive.infolist()), default=0) != 0:
        raise ValueError("its end is missing")
    return archive


def _member(archive: zipfile.ZipFile, name: str) -> str:
    """torch wants all members in one top folder."""
    return f"{archive.namelist()[0].partition('/')[0]}/{name}"


def _is_legacy(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(len(_LEGACY_START)) == _LEGACY_START


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Bad bytes raise almost anything. A failing disk is not damage: the file may be sound."""
    try:
        yield
    except Exception as error:
        is_the_system = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
        if is_the_system or isinstance(error, MemoryError):
            raise
        raise DamagedFileError(f"{path} is damaged ({error})") from error


@contextmanager
def _checksums() -> Iterator[None]:
    were_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(were_on)
