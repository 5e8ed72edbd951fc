"""Which files to keep. It knows nothing of disks or ranks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_STATE_VERSION = 1


class Item(NamedTuple):
    """``priority`` is the step, or the score, which is negated where lower is better."""

    priority: float
    filename: str


class Retention:
    """Keeps the best ``n_saved`` files if it is ``ranked``, and otherwise the newest.

    Attributes:
        items: The next to go comes first.
    """

    def __init__(self, n_saved: int | None, ranked: bool, greater_or_equal: bool = False) -> None:
        self.n_saved, self._ranked, self._greater_or_equal = n_saved, ranked, greater_or_equal
        self.items: list[Item] = []

    def admits(self, new: Item) -> bool:
        if not self._ranked:
            return True
        if any(item.filename == new.filename and item.priority > new.priority for item in self.items):
            return False
        if self.n_saved is None or len(self.items) < self.n_saved:
            return True
        bar = self.items[-self.n_saved].priority
        return new.priority >= bar if self._greater_or_equal else new.priority > bar

    def split(self, new: Item) -> tuple[list[Item], list[Item]]:
        """What stays and what goes once ``new`` is written. Nothing changes until then."""
        items = self._merged(self.items, [new])
        surplus = 0 if self.n_saved is None else max(len(items) - self.n_saved, 0)
        return items[surplus:], items[:surplus]

    def remember(self, older: Iterable[Item]) -> None:
        self.items = self._merged(list(older), self.items)

    def _merged(self, older: list[Item], newer: list[Item]) -> list[Item]:
        overwritten = {item.filename for item in newer}
        items = [item for item in older if item.filename not in overwritten] + newer
        return sorted(items, key=lambda item: item.priority) if self._ranked else items


def state_of(items: list[Item]) -> dict[str, Any]:
    """A Checkpoint's own state, which ignite's can load too."""
    return {"version": _STATE_VERSION, "_saved": [tuple(item) for item in items]}


def items_from(state: Mapping[str, Any]) -> list[Item]:
    if not (isinstance(state, Mapping) and "_saved" in state):
        raise ValueError(f"Expected the state of a Checkpoint, with the key '_saved', got {state!r}")
    if state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise ValueError(f"This state has version {state['version']}. Upgrade instep to load it.")
    return [Item(*item) for item in state["_saved"]]
