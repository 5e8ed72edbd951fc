"""A user's function or `BaseSaveHandler`, as a store. What goes into it cannot be read back."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ignite.handlers.checkpoint import BaseSaveHandler

from ....distributed.exchange.channel import Channel
from ..naming import Naming
from .base import Contents, Label, Listing, Store


class CallbackStore(Store):
    def __init__(self, save_handler: Callable[..., Any]) -> None:
        self.save_handler = save_handler

    def save(self, contents: Contents, label: Label, metadata: Mapping[str, Any]) -> None:
        call_saver(self.save_handler, contents.payload, label.filename, metadata)

    def load(self, filename: str, channel: Channel, writer: int, tag: str) -> Contents:
        raise self._cannot_read(filename)

    def list(self, naming: Naming) -> Listing:
        return Listing()

    def verify(self, filename: str, channel: Channel, writer: int, tag: str) -> None:
        raise self._cannot_read(filename)

    def remove(self, filename: str, series: str) -> None:
        if isinstance(self.save_handler, BaseSaveHandler):
            self.save_handler.remove(filename)

    def locate(self, filename: str) -> str:
        return filename

    def _cannot_read(self, filename: str) -> TypeError:
        return TypeError(f"Reading {filename} needs a folder or a DiskSaver, got {self.save_handler!r}")


def call_saver(saver: Callable[..., Any], payload: Any, filename: str, metadata: Mapping[str, Any]) -> None:
    """It need not take the metadata."""
    arguments = (payload, filename, metadata)
    try:
        inspect.signature(saver).bind(*arguments)
    except TypeError:
        arguments = arguments[:2]
    saver(*arguments)
