"""Metrics in ignite's style keep their state in attributes. Two decorators say how those cross ranks."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce, wraps
from numbers import Number
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from ignite.metrics import Metric as IgniteMetric
from ignite.metrics.metric import sync_all_reduce as ignites_sync_all_reduce

from ...common.nested import map_tensors
from ...distributed.data.shares import warn_if_counted_again
from ...distributed.discovery import channel_of
from ...distributed.errors import MismatchError
from ...distributed.exchange.reduce import combine
from .identity import Identity, gather_under_tag
from .overrides import is_ours
from .own_samples import PASS_PLAIN, is_spread_over

Method = TypeVar("Method", bound=Callable[..., Any])
Operations = dict[str, str]
"""For each attribute's name, one of the operations of ``all_reduce``."""

_OPERATIONS = {"SUM": "sum", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}
_IGNITES_WRAPPER = ignites_sync_all_reduce()(lambda: None).__code__
_DECLARED = "_instep_reduces"
_BEING_REDUCED = "_instep_being_reduced"


def sync_all_reduce(*attrs: str) -> Callable[[Method], Method]:
    """Decorates a metric's ``compute``, so that the named attributes hold their totals over all ranks.

    It is for a metric in ignite's style, which keeps its state in attributes. Every rank must call the
    decorated method, and the ranks communicate once for all the attributes. Each rank's own values are put
    back afterwards, also after an exception. Decorated methods may call each other.

    >>> from instep.metrics import Metric
    >>> class Longest(Metric):
    ...     _state_dict_all_req_keys = ("_length",)
    ...     @reinit__is_reduced
    ...     def reset(self):
    ...         self._length = 0
    ...     @reinit__is_reduced
    ...     def update(self, output):
    ...         self._length = max(self._length, len(output))
    ...     @sync_all_reduce("_length:MAX")
    ...     def compute(self):
    ...         return self._length
    >>> metric = Longest()
    >>> metric.update("four")
    >>> metric.compute()
    4

    Args:
        *attrs: The names of attributes that hold numbers or tensors. "name" and "name:SUM" give the sum.
            The other all-reduce operations are "name:MIN", "name:MAX" and "name:PRODUCT".
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def with_totals(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, IgniteMetric):
                raise RuntimeError(f"sync_all_reduce is for the methods of a Metric, got {type(self)}")
            _note_progress(self, awaits_compute=False)
            with _reduced(self, dict(map(_parsed, attrs)), method.__name__):
                return method(self, *args, **kwargs)

        setattr(with_totals, _DECLARED, (*getattr(method, _DECLARED, ()), *attrs))
        return cast(Method, with_totals)

    return decorate


def reinit__is_reduced(func: Method) -> Method:
    """Decorates the ``reset`` and ``update`` of a metric in ignite's style. See `sync_all_reduce`.

    After the method has run, a result that the metric has cached in ``_result`` is set to None.
    """
    is_users_update = func.__name__ == "update" and not is_ours(func.__module__)

    @wraps(func)
    def forgetting(self: Any, *args: Any, **kwargs: Any) -> None:
        if is_users_update and args:
            _look_at_output(self, args[0])
        func(self, *args, **kwargs)
        _note_progress(self, awaits_compute=func.__name__ != "reset")
        forget_result(self)

    setattr(forgetting, _DECLARED, getattr(func, _DECLARED, ()))
    return cast(Method, forgetting)


def replace_ignites_decorator(cls: type) -> None:
    """Its import is easily left as it was, and it would pass over the metric's group and our backends."""
    for name, method in list(vars(cls).items()):
        if isinstance(method, FunctionType) and method.__code__ is _IGNITES_WRAPPER:
            attrs = inspect.getclosurevars(method).nonlocals["attrs"]
            setattr(cls, name, sync_all_reduce(*attrs)(vars(method)["__wrapped__"]))


def is_decorated(method: Any) -> bool:
    return hasattr(method, _DECLARED)


def forget_result(metric: Any) -> None:
    if "_result" in vars(metric):
        metric._result = None


def declared_operations(metric: Any) -> Operations:
    """How its class combines each attribute. One that it combines in several ways is left out."""
    members = (member for base in type(metric).__mro__ for member in vars(base).values())
    methods = (member.fget if isinstance(member, property) else member for member in members)
    declared = [getattr(method, "__dict__", {}).get(_DECLARED, ()) for method in methods]
    pairs = list(dict.fromkeys(_parsed(attr) for attrs in declared for attr in attrs))
    names = [name for name, _ in pairs]
    return {name: how for name, how in pairs if names.count(name) == 1}


def has_summed_anything(metric: Any) -> bool:
    sums = [vars(metric).get(name) for name, how in declared_operations(metric).items() if how == "sum"]
    return any(each.any() if isinstance(each, torch.Tensor) else each for each in sums)


def value_of(metric: Any, name: str) -> Any:
    """This rank's own, also while a decorated method has the total in its place."""
    if name in (unreduced := vars(metric).get(_BEING_REDUCED, ({}, {}))[1]):
        return unreduced[name]
    if name not in vars(metric) and not hasattr(type(metric), name):
        raise ValueError(f"{type(metric).__name__} has no attribute {name!r}. Set it in reset.")
    return getattr(metric, name)


def total_of(name: str, values: Sequence[Any], how: str) -> Any:
    """A rank without samples may still hold the plain 0 that it was reset to, beside the others' vectors."""
    if tensors := [value for value in values if isinstance(value, torch.Tensor)]:
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
        if not dtype.is_floating_point and any(isinstance(value, float) for value in values):
            dtype = torch.promote_types(dtype, torch.float64)
        shape = max((tensor.shape for tensor in tensors), key=len)
        on_host = [torch.as_tensor(value, dtype=dtype, device="cpu") for value in values]
        values = [value if value.ndim else value.expand(shape) for value in on_host]
    try:
        return combine(values, how)
    except MismatchError as error:
        raise MismatchError(f"Cannot reduce {name}. {error}") from None


def placed_like(own: Any, total: Any, metric: Any) -> Any:
    device = own.device if isinstance(own, torch.Tensor) else metric._device
    return total.to(device) if isinstance(total, torch.Tensor) else total


def _parsed(attr: str) -> tuple[str, str]:
    name, colon, how = attr.partition(":")
    if colon and how not in _OPERATIONS:
        raise ValueError(f"sync_all_reduce takes the operations {list(_OPERATIONS)}, got {how!r}")
    return name, _OPERATIONS[how or "SUM"]


def _note_progress(metric: Any, awaits_compute: bool) -> None:
    # The decorators also work on ignite's own base, which has no state, group or identity of ours.
    if (state := vars(metric).get("_rank_state")) is not None:
        state.awaits_compute = awaits_compute


def _look_at_output(metric: Any, output: Any) -> None:
    """A user's ``update`` gets the output as it is, so nothing keeps its samples from counting twice."""
    if (state := vars(metric).get("_rank_state")) is None or state.awaits_compute or metric._has_terms():
        return
    if is_spread_over(output, metric._group):
        warnings.warn(
            f"{type(metric).__name__}.update is given a DTensor that other ranks of its group have too, so "
            f"samples may count more than once. {PASS_PLAIN}",
            stacklevel=1,
        )
    state.mark = None
    state.note_first(output, metric._group)


@contextmanager
def _reduced(metric: Any, operations: Operations, doing: str) -> Iterator[None]:
    # A decorated method may call another, which must not add the totals up again.
    outer_operations, unreduced = outer = vars(metric).get(_BEING_REDUCED, ({}, {}))
    operations = {name: how for name, how in operations.items() if outer_operations.get(name) != how}
    totals = _totals_over_ranks(metric, operations, doing)
    own = {name: value_of(metric, name) for name in totals}
    before = {name: vars(metric)[name] for name in totals if name in vars(metric)}
    vars(metric).update(totals, **{_BEING_REDUCED: (outer_operations | operations, own | unreduced)})
    try:
        yield
    finally:
        for name in totals:
            vars(metric).pop(name, None)
        vars(metric).update(before, **{_BEING_REDUCED: outer})


def _totals_over_ranks(metric: Any, operations: Operations, doing: str) -> dict[str, Any]:
    is_on_our_base = isinstance(vars(metric).get("_metric_identity"), Identity)
    channel = channel_of(metric._group if is_on_our_base else None)
    if channel.size == 1 or not operations:
        return {}
    tag = metric._tag(doing) if is_on_our_base else f"{doing} of {type(metric).__name__}"
    with channel.guard(tag):
        own = {name: value_of(metric, name) for name in operations}
        for name, value in own.items():
            if not isinstance(value, Number | torch.Tensor):
                raise TypeError(f"sync_all_reduce takes numbers and tensors, but {name} is a {type(value)}")
        on_host = map_tensors(torch.Tensor.cpu, own)
    mark = metric._rank_state.mark if is_on_our_base else None
    by_rank, marks = zip(*gather_under_tag(channel, tag, (on_host, mark)), strict=True)
    if "sum" in operations.values():
        warn_if_counted_again(type(metric).__name__, marks)
    return {
        name: placed_like(own[name], total_of(name, [each[name] for each in by_rank], how), metric)
        for name, how in operations.items()
    }
