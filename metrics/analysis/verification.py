"""Checks a class's declaration that its terms have a row for each sample."""

from collections.abc import Callable, Sequence
from typing import Any

from ...common.arguments import identity
from ...distributed.discovery import local
from ..core.errors import NoRowsError
from ..core.metric import Metric
from ..core.stateful import stand_in_for
from .collecting.by_rows import RowCollector
from .collecting.choice import declares_rows
from .collecting.columns import Role, Use
from .wrapper import collect


def check_rows(metric: Any, output: Any, samples: Sequence[Any], same: Callable[[Any, Any], bool]) -> None:
    """Raises unless each sample's rows in the terms of ``output`` add up to its terms when it is alone."""
    if not (isinstance(metric, Metric) and declares_rows(metric)) or metric._may_lack_rows:
        return
    metric = stand_in_for(metric)
    # These are the arguments of update, and no engine's outputs.
    vars(metric).update(_output_transform=identity, _group=local())
    collector = RowCollector((Use(Role.SAMPLE, "sample"), metric), local())
    count = collect([collector], output)
    ledger = collector._view_in(collector._own_state().snapshot(with_restored=False).values())
    if count != len(samples):
        # Its inputs make other rows of the samples, which a wrapper then takes one by one.
        return
    for index, rows in ledger.split().items():
        alone = stand_in_for(metric)
        alone.update(samples[int(index)])
        totals, wanted = rows.snapshot().values(), alone._own_state().snapshot(with_restored=False).values()
        for name in sorted(totals.keys() | wanted.keys()):
            if not same(totals.get(name), wanted.get(name)):
                raise NoRowsError(
                    f"the rows of sample {index} in the term {name!r} give {totals.get(name)!r:.200}, but "
                    f"that sample alone gives {wanted.get(name)!r:.200}"
                )
