"""Which files to keep. It knows nothing of stores or ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_STATE_VERSION = 1


class Item(NamedTuple):
    """``priority`` is the step, or the score, which is negated where lower is better."""

    priority: float
    filename: str


@dataclass(frozen=True)
class Retention:
    """Keeps the best ``n_saved`` files by ``mode``, "max" or "min", or the newest if that is None.

    In each list of items, the next to go comes first.
    """

    n_saved: int | None
    mode: str | None
    greater_or_equal: bool = False

    def item(self, filename: str, step: float | None, score: float | None) -> Item:
        return Item((step or 0) if score is None else -score if self.mode == "min" else score, filename)

    def admits(self, items: list[Item], new: Item) -> bool:
        if self.mode is None:
            return True
        if any(item.filename == new.filename and item.priority > new.priority for item in items):
            return False
        if self.n_saved is None or len(items) < self.n_saved:
            return True
        bar = items[-self.n_saved].priority
        return new.priority >= bar if self.greater_or_equal else new.priority > bar

    def split(self, items: list[Item], new: Item) -> tuple[list[Item], list[Item]]:
        """What stays and what goes once ``new`` is written."""
        items = self.merged(items, [new])
        surplus = 0 if self.n_saved is None else max(len(items) - self.n_saved, 0)
        return items[surplus:], items[:surplus]

    def merged(self, older: list[Item], newer: list[Item]) -> list[Item]:
        overwritten = {item.filename for item in newer}
        items = [item for item in older if item.filename not in overwritten] + newer
        return items if self.mode is None else sorted(items, key=lambda item: item.priority)


def state_of(items: list[Item]) -> dict[str, Any]:
    """A Checkpoint's own state, which ignite's can load too."""
    return {"version": _STATE_VERSION, "_saved": [tuple(item) for item in items]}


def items_from(state: Mapping[str, Any]) -> list[Item]:
    if not (isinstance(state, Mapping) and "_saved" in state):
        raise ValueError(f"Expected the state of a Checkpoint, with the key '_saved', got {state!r}")
    if state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise ValueError(f"This state has version {state['version']}. Upgrade instep to load it.")
    return [Item(*item) for item in state["_saved"]]
