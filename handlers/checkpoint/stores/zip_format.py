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
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import IO, Any

import torch
from torch.utils.serialization import config

from ....common.streams import RangeStream
from ....common.urls import redacted
from .base import Contents, DamagedFileError, Label
from .folders import Folder

VERSION = 2
_LABEL, _RECORD = "instep/label.json", "instep/run.pt"
_READ_BYTES = 1 << 23
_FOLDER_ATTRIBUTE = 0x10
# torch's format before the zip file begins with this pickled number.
_LEGACY_START = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"


def write(
    file: IO[bytes], payload: Any, label: Label | None, record: Any, options: Mapping[str, Any]
) -> None:
    """``file`` is only ever written to. ``options`` are those of ``torch.save``."""
    # torch.save leaves no room for more members, and takes from a global whether to write checksums.
    archive: Any = torch._C.PyTorchFileWriter(file, True, config.save.storage_alignment)
    try:
        torch.serialization._save(
            payload,
            archive,
            options.get("pickle_module", pickle),
            options.get("pickle_protocol", torch.serialization.DEFAULT_PROTOCOL),
            options.get("_disable_byteorder_record", False),
        )
        if label is not None:
            text = json.dumps({"version": VERSION, **asdict(label)}).encode()
            archive.write_record(_LABEL, text, len(text))
            if record is not None:
                torch.save(record, buffer := io.BytesIO())
                archive.write_record(_RECORD, buffer.getvalue(), buffer.tell())
    except BaseException:
        # An archive that is left open ends the process. After a refused write, closing it fails too.
        with suppress(Exception):
            archive.write_end_of_file()
        raise
    archive.write_end_of_file()


def read_label(folder: Folder, name: str) -> Label | None:
    """None for a file that ignite or plain ``torch.save`` wrote."""
    with folder.open(name) as file, _blaming(_place(folder, name)):
        if (member := _find_member(file, _LABEL)) is None:
            return None
        with zipfile.ZipFile(file) as archive:
            text = archive.read(member)
    fields = json.loads(text)
    if (version := fields.pop("version")) not in range(1, VERSION + 1):
        raise ValueError(f"{_place(folder, name)} has format version {version}. Upgrade instep to use it.")
    return Label(**fields)


def verify(folder: Folder, name: str) -> None:
    """Raises `DamagedFileError` unless every checksum is right, which ``torch.load`` does not look at."""
    with folder.open(name) as file, _blaming(_place(folder, name)):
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
        for member in reader.get_all_records():
            reader.get_record_offset(member)


def read(folder: Folder, name: str) -> Contents:
    with folder.open(name) as file:
        return read_stream(file, _place(folder, name))


def read_payload(folder: Folder, name: str) -> Any:
    with folder.open(name) as file:
        return load(file, _place(folder, name))


def read_stream(file: IO[bytes], place: str) -> Contents:
    """``place`` names it in errors."""
    payload = load(file, place)
    if (member := _find_member(file, _RECORD)) is None:
        return Contents(payload, None)
    file.seek(0)
    reader: Any = torch._C.PyTorchFileReader(file)
    offset = reader.get_record_offset(_RECORD)

    def fetch(start: int, count: int) -> bytes:
        file.seek(offset + start)
        return file.read(min(count, _READ_BYTES))

    # In place, since with gradients it is as large as the model.
    with RangeStream(member.file_size, fetch) as record:
        return Contents(payload, load(record, place))


def load(file: IO[bytes], place: str) -> Any:
    file.seek(0)
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "holds more than tensors and plain data, or was saved with a newer pickle_protocol"
        raise pickle.UnpicklingError(f"{place} {problem}. {error}") from None


def _place(folder: Folder, name: str) -> str:
    return redacted(folder.locate(name))


def _find_member(file: IO[bytes], name: str) -> zipfile.ZipInfo | None:
    if _is_legacy(file):
        return None
    with _open_archive(file) as archive:
        # torch puts all members in one top folder.
        members = {each.filename.partition("/")[2]: each for each in archive.infolist()}
    return members.get(name)


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    # In a file that has lost its end, Python finds the directory of the record, which is a zip file too.
    if min((each.header_offset for each in archive.infolist()), default=0) != 0:
        raise ValueError("its end is missing")
    return archive


def _is_legacy(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(len(_LEGACY_START)) == _LEGACY_START


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Bad bytes raise almost anything. A failing disk is not damage: the file may be sound."""
    try:
        yield
    except Exception as error:
        # zipfile calls a file that it fails to read "not a zip file".
        cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
        is_the_system = isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL)
        if cause is not None and (is_the_system or isinstance(cause, MemoryError)):
            raise cause from None
        raise DamagedFileError(f"{place} is damaged ({error})") from error
