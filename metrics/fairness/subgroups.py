"""The subgroups that a metric declares, and the keys that its samples have among them."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch

from ...common.columns import is_list_of_samples, read_column
from ...common.results import Key
from ..analysis.collecting.collector import MOST_SLICES
from ..analysis.collecting.columns import as_column, plain_column
from ..analysis.collecting.sharded import dtensors_in
from ..core.tensors import PICK_IT_OUT, describe

LABELS = "group_labels"
UNDECLARED_FLOAT = -(2**63)
"""The one key of all floats that are no declared subgroup."""


class Subgroups:
    """Slices have strings and ints as keys, but subgroups may be floats and tensors too.

    Attributes:
        names: For each key, the subgroup as it was declared, and in that order.
    """

    def __init__(self, groups: Iterable[Any], entries: Sequence[str]) -> None:
        if isinstance(groups, str) or not isinstance(groups, Iterable):
            raise TypeError(f"groups must be a list of numbers or of strings, got {groups!r:.80}")
        self._entries, self._values = entries, {}
        self.names: dict[Key, Any] = {}
        for name in groups:
            value = name.item() if getattr(name, "ndim", None) == 0 else name
            self.names.setdefault(key := _key_of(value), name)
            self._values[key] = value
            if len(self.names) > MOST_SLICES:
                raise ValueError(f"groups may have at most {MOST_SLICES:,} subgroups")
        if len(kinds := {isinstance(key, str) for key in self.names}) != 1:
            raise ValueError(f"groups must have either numbers or strings, got {list(self.names.values())}")
        self._are_strings = kinds.pop()

    def triple_in(self, output: Any) -> tuple[Any, ...]:
        """``(y_pred, y, group_labels)``, as they came."""
        if isinstance(output, Mapping) or (is_list_of_samples(output) and output):
            return tuple(read_column(f"The entry {entry}", entry, output) for entry in self._entries)
        if not isinstance(output, tuple | list) or len(output) < 3:
            raise ValueError(f"Expected (y_pred, y, {LABELS}), got {describe(output)}. {PICK_IT_OUT}")
        return tuple(output[:3])

    def with_keys(self, output: Any) -> tuple[Any, ...]:
        """``(y_pred, y, keys)``"""
        y_pred, y, labels = triple = self.triple_in(output)
        # A wrapper only looks where they lead, and comes again with this rank's rows.
        if dtensors_in(triple):
            return triple
        labels = plain_column(labels)
        are_strings = isinstance(labels, list | tuple) and any(isinstance(each, str) for each in labels[:1])
        labels = labels if are_strings else as_column(labels, LABELS)
        for name, side in ("y_pred", y_pred), ("y", y):
            if getattr(side, "ndim", 0) and len(side) != len(labels):
                raise ValueError(f"{name} has {len(side)} rows, but {LABELS} has {len(labels)}")
        if len(labels) and are_strings != self._are_strings:
            kinds = ["numbers", "strings"]
            raise TypeError(f"groups has {kinds[self._are_strings]}, but {LABELS} has {kinds[are_strings]}")
        if not (isinstance(labels, torch.Tensor) and labels.is_floating_point()):
            return y_pred, y, labels
        # Compared in the labels' dtype, in which a declared 0.1 is the label 0.1.
        rounded = torch.tensor([*self._values.values()], dtype=labels.dtype, device="cpu")
        if len(labels) and len(set(rounded.tolist())) < len(rounded):
            raise TypeError(
                f"{LABELS} is {labels.dtype}, in which some of groups are equal. Give it as ints."
            )
        keys: Any = torch.full_like(labels, UNDECLARED_FLOAT, dtype=torch.int64)
        for key, value in self._values.items() if len(labels) else ():
            keys = keys.masked_fill(labels == value, key)
        return y_pred, y, keys


def _key_of(value: Any) -> Key:
    if isinstance(value, str):
        return str.__str__(value)
    if not isinstance(value, Real) or not abs(float(value)) < 2**63:
        raise TypeError(f"A subgroup must be a string or a number that an int64 can hold, got {value!r:.80}")
    whole = int(value)  # pyright: ignore[reportArgumentType]
    # Any other float is known by its bits.
    return whole if whole == value else struct.unpack("q", struct.pack("d", value))[0]
