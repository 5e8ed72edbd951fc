"""Skips a route that only picks entries of a tuple. For a small batch it costs more than the metric."""

from dataclasses import dataclass
from typing import Any

import torch

from ....common.arguments import identity
from ....distributed.data.repeats import current_repeats
from ...core.inputs import Inputs
from ...core.overrides import overrides
from .columns import Use
from .routes import Route


@dataclass(frozen=True)
class Shortcut:
    """Outputs of that form reach a metric with those inputs as their entries at those places."""

    form: list[Any]
    inputs: Inputs
    places: list[int]

    @staticmethod
    def of(route: Route, output: Any, batch: tuple[torch.Tensor, ...]) -> "Shortcut | None":
        """From one output, and the batch that the route has made of it."""
        *uses, metric = route
        is_plain = metric._output_transform is identity and all(
            isinstance(use, Use) and isinstance(use.column, int) for use in uses
        )
        if not is_plain or overrides(type(metric.inputs), "unpack") or not (form := _form_of(output)):
            return None
        places = {id(entry): place for place, entry in enumerate(output)}
        # Keys of that dtype are checked by their values.
        if len(places) < len(output) or any(
            id(each) not in places or each.dtype == torch.uint64 for each in batch
        ):
            return None
        return Shortcut(form, metric.inputs, [places[id(each)] for each in batch])

    def batch_in(self, output: Any, metric: Any) -> tuple[torch.Tensor, ...] | None:
        is_as_before = metric.inputs is self.inputs and metric._output_transform is identity
        if is_as_before and _form_of(output) == self.form and not current_repeats().is_here:
            return tuple([output[place] for place in self.places])
        return None


def _form_of(output: Any) -> list[Any] | None:
    if type(output) is tuple and set(map(type, output)) == {torch.Tensor}:
        return [(entry.shape, entry.dtype, entry.device) for entry in output]
    return None
