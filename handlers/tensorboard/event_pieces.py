"""A log behind a URL. An object cannot grow, so its events go up in pieces, each a new event file."""

import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path
from typing import Any

from ...common import remote_files
from ...common.urls import joined, redacted
from ...distributed.exchange.long_work import long_work
from .event_file import encoded, end_marker, events_in, is_event_file, new_file_name

_SECONDS_PER_PIECE = 60.0
_MOST_BYTES_HELD = 1 << 26
_DOWNLOADS_AT_ONCE = 16


class EventPieces:
    """Stands in for an `EventFile`. A timer uploads what has gathered, so a slow store holds up no step."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._gathered = bytearray()
        # By name. One that failed may have arrived, so it is sent again as it was, and no event shows twice.
        self._unsent: dict[str, bytes] = {}
        self._timer: threading.Timer | None = None
        self._failure: OSError | None = None
        self._has_warned = self.is_under_way = False
        self._gathering, self._uploading = threading.Lock(), threading.Lock()

    def append(self, events: Sequence[Any]) -> None:
        self.is_under_way = True
        with self._gathering:
            self._gathered += encoded(events, starts_file=not self._gathered)
            if self._timer is None:
                self._start_timer()
        if len(self._gathered) > _MOST_BYTES_HELD:
            self._flush()
        elif (failure := self._failure) is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"TensorBoard cannot upload to {redacted(self._url)}: {failure.strerror}. "
                "The run goes on, and its events are kept for the next try.",
                stacklevel=1,
            )

    def sync(self) -> None:
        """Left to the timer, since a trainer may validate many times a minute."""

    def finish(self) -> None:
        """By the marker, the next job knows that nothing was lost."""
        if self.is_under_way:
            self.append([end_marker()])
            self.is_under_way = False
        self._flush()

    @long_work("uploading TensorBoard's events")
    def _flush(self) -> None:
        """Uploads all that is left, or else saves it on this machine and warns."""
        with self._gathering:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
        with self._uploading:
            if (failure := self._upload()) is None:
                return
            self._close_piece()
            folder = Path(tempfile.mkdtemp(prefix="instep-events-"))
            for name in list(self._unsent):
                (folder / name).write_bytes(self._unsent.pop(name))
        warnings.warn(
            f"TensorBoard could not upload its last events to {redacted(self._url)}: {failure.strerror}. "
            f"They are in {folder} on this machine. Copy its files there to complete the log.",
            stacklevel=1,
        )

    def catch_up(self) -> Iterator[Any]:
        """All the events of the folder, and those that are yet to go there."""
        with self._uploading:
            self._close_piece()
            entries = remote_files.entries(self._url)
            names = {name for name, is_folder in entries.items() if is_event_file(name) and not is_folder}
            unsent = dict(self._unsent)
        names = sorted(names | unsent.keys())

        def read(name: str) -> bytes:
            return unsent.get(name) or remote_files.read_whole(joined(self._url, name))

        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            # Other drivers would open a connection for each thread.
            each = pool.map if remote_files.is_object_store(self._url) else map
            for start in range(0, len(names), _DOWNLOADS_AT_ONCE):
                for data in each(read, names[start : start + _DOWNLOADS_AT_ONCE]):
                    yield from events_in(BytesIO(data))

    def _upload_on_time(self) -> None:
        with self._uploading:
            self._failure = self._upload()
        with self._gathering:
            # Unless finish has dismissed it meanwhile.
            if self._timer is threading.current_thread():
                self._timer = None
                if self._gathered or self._unsent:
                    self._start_timer()

    def _start_timer(self) -> None:
        self._timer = threading.Timer(_SECONDS_PER_PIECE, self._upload_on_time)
        self._timer.daemon = True
        self._timer.start()

    def _upload(self) -> OSError | None:
        """In order, since a reader that has moved on to a file never goes back."""
        try:
            # While the store is away, events gather in one piece and not in many.
            self._send_unsent()
            self._close_piece()
            self._send_unsent()
        except OSError as error:
            return error
        self._failure, self._has_warned = None, False
        return None

    def _send_unsent(self) -> None:
        for name, data in list(self._unsent.items()):
            remote_files.make_folder(self._url)
            # Readers would take a draft with "tfevents" in its name for a piece.
            draft = joined(self._url, f".{name.replace('tfevents', 'draft')}")
            with remote_files.uploading(joined(self._url, name), draft) as file:
                file.write(data)
            del self._unsent[name]

    def _close_piece(self) -> None:
        with self._gathering:
            if self._gathered:
                self._unsent[new_file_name()], self._gathered = bytes(self._gathered), bytearray()
