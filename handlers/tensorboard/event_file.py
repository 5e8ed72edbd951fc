"""Reads and writes TensorBoard's event files.

tensorboardX supplies the messages and the checksum. Its writer is not used: that has a thread which
dies at a write error and then blocks the caller, and a queue which is lost if the process is killed.
"""

import os
import socket
import struct
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboardX.proto import event_pb2
from tensorboardX.record_writer import masked_crc32c

Event: Any = vars(event_pb2)["Event"]
_START, _STOP = vars(event_pb2)["SessionLog"].START, vars(event_pb2)["SessionLog"].STOP
_HEAD = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_PLUGINS = {"simple_value": "scalars", "image": "images", "histo": "histograms", "audio": "audio"}


class EventFile:
    """A new file in ``folder``, made at the first `append`. It is never left open."""

    def __init__(self, folder: Path) -> None:
        self.path, self._intact_bytes = folder / new_file_name(), 0

    def append(self, events: Sequence[Any]) -> None:
        """The system has the events when this returns. After an OSError it may be called again."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            size = min(file.tell(), self._intact_bytes)
            if file.tell() > size:
                # A reader would stop at the part of a record that a failed write left.
                file.truncate(size)
            size += file.write(encoded(events, starts_file=not size))
        self._intact_bytes = size

    def sync(self) -> None:
        if self._intact_bytes:
            with self.path.open("ab") as file:
                os.fsync(file.fileno())

    def finish(self) -> None:
        """Nothing is held back."""

    def catch_up(self) -> Iterator[Any]:
        """All the events of the folder. If another process has written there, it goes on in a new file."""
        paths = sorted(path for path in self.path.parent.glob("*") if is_event_file(path.name))
        if any(path > self.path for path in paths):
            self.path, self._intact_bytes = self.path.with_name(new_file_name()), 0
        for path in paths:
            with path.open("rb") as file:
                yield from events_in(file)


class Logged(NamedTuple):
    """What a folder holds, on either side of some step.

    Attributes:
        last_steps: For each tag, the last step below it that a reader shows.
        later_tags: Those whose latest value is not below it, each with the plugin that shows it.
        has_open_end: It has events, and no `end_marker` follows them.
    """

    last_steps: dict[str, int]
    later_tags: dict[str, str]
    has_open_end: bool


def restart_markers(step: int, later_tags: Mapping[str, str]) -> list[Any]:
    """Events that hide all that was logged from ``step`` on, in each of TensorBoard's readers.

    The default one knows no markers. It drops a tag's later points when the tag goes back, and does not
    show a value that it cannot read. The others go by markers, but one of them ignores a run's first.
    """
    blanks = [value for tag, plugin in later_tags.items() for value in _blank(tag, plugin)]
    going_back = [Event(wall_time=time.time(), step=step, summary={"value": blanks})] if blanks else []
    return going_back + [Event(wall_time=time.time(), step=step, session_log={"status": _START})] * 2


def end_marker() -> Any:
    """Readers pass over it."""
    return Event(wall_time=time.time(), session_log={"status": _STOP})


def read_logged(events: Iterable[Any], before: float) -> Logged:
    steps: dict[str, list[int]] = {}
    plugins: dict[str, str] = {}
    latest: dict[str, int] = {}
    has_open_end = False
    for event in events:
        has_open_end = event.session_log.status != _STOP
        if event.session_log.status == _START:
            steps = {tag: [step for step in each if step < event.step] for tag, each in steps.items()}
        for value in event.summary.value:
            plugin = value.metadata.plugin_data.plugin_name or _PLUGINS.get(value.WhichOneof("value"), "")
            plugins.setdefault(value.tag, plugin)
            latest[value.tag] = event.step
            if event.step < before:
                steps.setdefault(value.tag, []).append(event.step)
    return Logged(
        {tag: max(each) for tag, each in steps.items() if each},
        {tag: plugins[tag] for tag, step in latest.items() if step >= before},
        has_open_end,
    )


def new_file_name() -> str:
    """Readers take files in the order of their names, so those of one second must sort as well."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"events.out.tfevents.{seconds}.{nanoseconds:09}.{socket.gethostname()}"


def is_event_file(name: str) -> bool:
    return "tfevents" in name


def encoded(events: Sequence[Any], starts_file: bool) -> bytes:
    version = [Event(wall_time=time.time(), file_version="brain.Event:2")] if starts_file else []
    return b"".join(map(_record, [*version, *events]))


def events_in(file: IO[bytes]) -> Iterator[Any]:
    """Up to the first damaged one, such as a killed process leaves."""
    remaining = file.seek(0, os.SEEK_END)
    file.seek(0)
    while remaining >= _HEAD.size:
        length, _ = _HEAD.unpack(file.read(_HEAD.size))
        remaining -= _HEAD.size + length + _CHECKSUM.size
        if remaining < 0:
            return
        try:
            yield Event.FromString(file.read(length + _CHECKSUM.size)[:length])
        except DecodeError:
            return


def _blank(tag: str, plugin: str) -> list[dict[str, Any]]:
    """The first value declares the tag, in case the older files are deleted. The second takes its place."""
    return [
        {"tag": tag, "tensor": {}, "metadata": {"plugin_data": {"plugin_name": plugin}}},
        {"tag": tag, "obsolete_old_style_histogram": b""},
    ]


def _record(event: Any) -> bytes:
    data = event.SerializeToString()
    head = _HEAD.pack(len(data), masked_crc32c(struct.pack("<Q", len(data))))
    return head + data + _CHECKSUM.pack(masked_crc32c(data))
