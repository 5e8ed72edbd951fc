"""A metric for each slice of the samples."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ignite.exceptions import NotComputableError
from ignite.metrics import Metric as IgniteMetric

from ...common.columns import Column, check_column
from ...common.results import Key, Slices
from ..core.partial_results import computing_parts, in_one_form, or_missing, warn_of_result
from .collecting.collector import View
from .collecting.columns import Role, Use
from .ledger.ledger import Ledger
from .wrapper import Evaluator, Wrapper

_MOST_KEYS_LISTED = 5


class BySlice(Wrapper):
    """A metric for each slice of the samples, such as each site or language, as a dict sorted by key.

    No rank needs to know the keys beforehand, and the ranks communicate once for all slices. The result's
    ``num_samples`` has the size of each slice.

    >>> from instep.metrics import Accuracy
    >>> metric = BySlice(Accuracy(), by="site")
    >>> metric.update({"y_pred": [1, 0, 1], "y": [1, 1, 1], "site": ["b", "b", "a"]})
    >>> result = metric.compute()
    >>> result, result.num_samples
    ({'a': 1.0, 'b': 0.5}, {'a': 1, 'b': 2})

    Attached to an engine, it writes the dict under its name, and each slice's result under ``name/key``.

    A slice without a result, such as an AUC with one class, gets NaN. One warning names all the slices that
    share a reason. A NaN among the inputs affects only its own slice. Bad values raise as they do without
    slices.

    Args:
        metric: Any of instep's metrics that defines ``terms``, except `Frequency`. Groups, arithmetic and
            `from_torchmetrics` work too.
        by: The column of keys: a key of a dict output, an index into a tuple, or a function of the output.
            Its values are strings, ints or bools. More than 10,000 different ones are an error.

    Note:
        A `Loss`, and a metric that does not set ``terms_are_per_sample``, is copied for each slice, so its
        cost grows with the number of slices. Each copy gets its slice's part of every entry of the output
        that has a row for each sample. If the class has its own ``update``, a copy keeps the attributes
        that the metric had when the slice was first seen.

        If a loss function's means over parts of a batch do not add up to its mean over the whole, as with
        class weights, a warning says so and names the fix.
    """

    def __init__(self, metric: IgniteMetric, by: Column) -> None:
        super().__init__(metric, Use(Role.SLICE, "BySlice's by", check_column("by", by)))

    def _result_of(self, views: Sequence[View], evaluate: Evaluator) -> Slices:
        if not (slices := split(views)):
            raise NotComputableError("BySlice has no samples on any rank")
        results = results_of_parts(partial(or_missing, evaluate), slices.items(), "slice")
        counts = {key: max(view.num_samples for view in own) for key, own in slices.items()}
        return Slices(zip(slices, in_one_form(results), strict=True), counts)


def split(views: Sequence[View]) -> dict[Key, list[View]]:
    """By sorted key, a view for each collector."""
    parts = [view.split() for view in views]
    keys: Any = {key for part in parts for key in part}
    return {key: [part.get(key, Ledger()) for part in parts] for key in sorted(keys)}


def results_of_parts(compute: Callable[[Any], Any], parts: Iterable[tuple[Any, Any]], noun: str) -> list[Any]:
    """It takes each part with its name. A warning comes once, and names the parts that it holds for."""
    results, names_by_warning = [], {}
    with computing_parts() as noted:
        for name, part in parts:
            results.append(compute(part))
            for note in noted:
                text = note if isinstance(note, str) else f"there is no result, so it is NaN: {note!r}"
                names_by_warning.setdefault(text, {})[name] = None
            noted.clear()
    for warning, names in names_by_warning.items():
        warn_of_result(f"In {in_words(noun, list(names))}, {warning}")
    return results


def in_words(noun: str, names: Sequence[Any]) -> str:
    more = f" and {len(names) - _MOST_KEYS_LISTED} more" if len(names) > _MOST_KEYS_LISTED else ""
    return f"the {noun}{'s' * (len(names) > 1)} {', '.join(map(repr, names[:_MOST_KEYS_LISTED]))}{more}"
