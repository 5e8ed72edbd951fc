"""From an engine's output to the arguments of a torchmetrics ``update``."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
import torch

from ...common.columns import is_list_of_samples
from ..core.tensors import as_tensor

_BY_PLACE = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values()) if self.kwargs else self.args

    def with_values(self, values: Sequence[Any]) -> "Call":
        by_place = len(self.args)
        return Call(tuple(values[:by_place]), dict(zip(self.kwargs, values[by_place:], strict=True)))

    def count_samples(self) -> int:
        """The length of the first batch that has any. Without a batch among the values it is one sample."""
        count = _length_of_first(self.values)
        return 1 if count is None else count


class Signature:
    """What the ``update`` of a metric takes.

    Args:
        metrics: It and those inside it, each with whether it has any inside itself.

    Attributes:
        required: The arguments that cannot be left out.
        takes_tensors: It is known to take no lists, so those stand for tensors.
    """

    def __init__(self, metrics: Sequence[tuple[Any, bool]]) -> None:
        updates = [
            (list(inspect.signature(type(metric).update).parameters.values())[1:], is_wrapper)
            for metric, is_wrapper in metrics
        ]
        parameters = [each for own, _ in updates for each in own]
        self._names = dict.fromkeys(each.name for each in parameters if each.kind in _BY_NAME)
        self._takes_any_name = any(
            each.kind is Parameter.VAR_KEYWORD
            for own, is_wrapper in updates
            if not is_wrapper
            for each in own
        )
        by_place = [[each for each in own if each.kind in _BY_PLACE] for own, _ in updates]
        self._first = {own[0].name for own in by_place if own}
        self.required = max(
            (tuple(each.name for each in own if each.default is Parameter.empty) for own in by_place), key=len
        )
        kinds = [str(own[0].annotation).lower() for own in by_place if own]
        self.takes_tensors = bool(kinds) and all(
            "tensor" in kind and not any(other in kind for other in ("list", "sequence", "dict"))
            for kind in kinds
        )

    def call_for(self, output: Any) -> Call:
        if isinstance(output, tuple) or (isinstance(output, list) and not _is_batch(output)):
            if output and type(output[-1]) is not torch.Tensor and self._are_keywords(output):
                return Call(tuple(output[:-1]), dict(output[-1]))
            return Call(tuple(output), {})
        return self._call_for_dict(output) if isinstance(output, Mapping) else Call((output,), {})

    def plain(self, value: Any, device: torch.device) -> Any:
        """An argument as the metric can use it."""
        is_array = isinstance(value, np.ndarray | list | tuple) and self.takes_tensors
        if isinstance(value, torch.Tensor) or (is_array and _holds_numbers(value)):
            return as_tensor(value, "An argument of update").to(device)
        if isinstance(value, Mapping):
            return {key: self.plain(each, device) for key, each in value.items()}
        return [self.plain(each, device) for each in value] if type(value) is list else value

    def _are_keywords(self, output: Sequence[Any]) -> bool:
        """Whether its last entry is. An argument may itself be a dict, so it must have those that lack."""
        last, lacking = output[-1], self.required[len(output) - 1 :]
        return isinstance(last, Mapping) and all(name in last for name in lacking)

    def _call_for_dict(self, output: Mapping[str, Any]) -> Call:
        by_place = () if self._first & output.keys() else ("y_pred", "y")[: len(self.required) or 2]
        by_place = [
            key for key in by_place if key in output and "y_pred" in output and key not in self._names
        ]
        names = [*self._names, *(output if self._takes_any_name else ())]
        kwargs = {name: output[name] for name in names if name in output and name not in by_place}
        if len(by_place) + len(kwargs) < max(len(self.required), 1):
            raise ValueError(
                f"The metric's update takes {list(self._names)}, but the output has the keys {list(output)}. "
                'Use those names, or "y_pred" and "y" for the first two, or give it an output_transform.'
            )
        return Call(tuple(output[key] for key in by_place), kwargs)


def _length_of_first(values: Iterable[Any]) -> int | None:
    """A dict may hold several batches, such as one for each task."""
    length = None
    for value in values:
        if getattr(value, "ndim", 0):
            length = value.shape[0]
        elif isinstance(value, list | tuple):
            length = len(value)
        elif isinstance(value, Mapping) and (inner := _length_of_first(value.values())) is not None:
            length = inner
        if length:
            break
    return length


def _is_batch(output: list[Any]) -> bool:
    """And no list of arguments, as a DataLoader makes of tuples."""
    return is_list_of_samples(output) or all(isinstance(each, int | float | str) for each in output)


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return not isinstance(value, str | Mapping)
