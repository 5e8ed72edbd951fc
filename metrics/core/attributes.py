"""State that a metric keeps in attributes, in ignite's style: how it crosses ranks, is saved and merges."""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from functools import reduce, wraps
from numbers import Number
from operator import getitem
from typing import Any, TypeVar, cast

import torch
from ignite.metrics import Metric as IgniteMetric

from ...common.nested import leaves, map_leaves, map_tensors, spell
from ...distributed.discovery import channel_of
from ...distributed.errors import MismatchError
from ...distributed.exchange.channel import Channel
from ...distributed.exchange.reduce import combine
from ...distributed.exchange.wire import digest
from .identity import Identity, naming_the_cure
from .saving import IGNITE_KEY
from .state import State

Method = TypeVar("Method", bound=Callable[..., Any])

_VERSION = 1
_OPERATIONS = {"SUM": "sum", "MIN": "min", "MAX": "max", "PRODUCT": "prod"}
_DECLARED = "_instep_reduces"
_BEING_REDUCED = "_instep_being_reduced"


def sync_all_reduce(*attrs: str) -> Callable[[Method], Method]:
    """While the decorated method runs, these attributes hold their totals over all ranks.

    Each is "name" for a sum, or "name:MIN", "name:MAX" or "name:PRODUCT". All cross in one exchange.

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
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def with_totals(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(self, IgniteMetric):
                raise RuntimeError(f"sync_all_reduce is for the methods of a Metric, got {type(self)}")
            _note_progress(self, awaits_compute=False)
            with _reduced(self, _operations(attrs), method.__name__):
                return method(self, *args, **kwargs)

        setattr(with_totals, _DECLARED, attrs)
        return cast(Method, with_totals)

    return decorate


def reinit__is_reduced(func: Method) -> Method:
    """For ``reset`` and ``update``. Afterwards a result that is cached in ``_result`` is None."""

    @wraps(func)
    def forgetting(self: Any, *args: Any, **kwargs: Any) -> None:
        func(self, *args, **kwargs)
        _note_progress(self, awaits_compute=func.__name__ != "reset")
        if "_result" in vars(self):
            self._result = None

    return cast(Method, forgetting)


def save(metric: Any, names: Sequence[str], channel: Channel, tag: str) -> dict[str, Any]:
    """Every rank calls it, and gets the attributes of all. Metrics among them save themselves."""
    with channel.guard(tag):
        own = {name: _attribute(metric, name) for name in names}
        metrics = {spell(keys): each.state_dict() for keys, each in _metrics_in(own)}
        plain = map_leaves(_as_saved, {name: _unboxed(value) for name, value in own.items()})
    with naming_the_cure():
        return {"version": _VERSION, "ranks": channel.gather(tag, plain), "metrics": metrics}


def from_ignite(metric: Any, names: Sequence[str], state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """What `save` would have given, from the state of this metric on ignite's base."""
    by_rank = state_dict[IGNITE_KEY]
    nested = _metrics_in({name: _attribute(metric, name) for name in names if name in by_rank[0]})
    metrics = {
        spell(keys): {IGNITE_KEY: [reduce(getitem, keys, each) for each in by_rank]} for keys, _ in nested
    }
    return {"version": _VERSION, "ranks": by_rank, "metrics": metrics}


def prepare_load(metric: Any, names: Sequence[str], saved: Mapping[str, Any] | None) -> Callable[[], None]:
    """Raises if the attributes cannot be loaded, and otherwise returns the function that loads them."""
    kind = type(metric).__name__
    if saved is None:
        if names:
            warnings.warn(f"The saved {kind} has none of {list(names)}, which stay as they are", stacklevel=1)
        return lambda: None
    channel = channel_of(metric._group)
    if saved["version"] != _VERSION:
        raise ValueError(f"These attributes have version {saved['version']}. Upgrade instep to load them.")
    if missing := [name for name in names if name not in saved["ranks"][0]]:
        raise ValueError(f"The saved {kind} lacks {missing}. It has {list(saved['ranks'][0])}.")
    current = {name: vars(metric).get(name) for name in names}
    shares = {name: _share(metric, name, [each[name] for each in saved["ranks"]], channel) for name in names}

    def load() -> None:
        for keys, each in _metrics_in(current):
            each.load_state_dict(saved["metrics"][spell(keys)])
        for name, share in shares.items():
            setattr(metric, name, _restored(current[name], share, metric._device))

    return load


def merged(metric: Any, other: Any, names: Sequence[str]) -> dict[str, Any]:
    """The attributes that the metric would have with the other's samples too."""
    operations = _declared_operations(metric)
    for name in (name for name in names if name not in operations):
        if not _are_settings([_attribute(each, name) for each in (metric, other)]):
            raise TypeError(f"{type(metric).__name__} cannot merge {name}: no sync_all_reduce says how")
    return {
        name: _placed(_total(name, [_attribute(metric, name), _attribute(other, name)], how), metric, name)
        for name, how in operations.items()
    }


def _operations(attrs: Sequence[str]) -> dict[str, str]:
    parts = [attr.partition(":") for attr in attrs]
    for _, colon, how in parts:
        if colon and how not in _OPERATIONS:
            raise ValueError(f"sync_all_reduce takes the operations {list(_OPERATIONS)}, got {how!r}")
    return {name: _OPERATIONS[how or "SUM"] for name, _, how in parts}


def _declared_operations(metric: Any) -> dict[str, str]:
    methods = [method for base in reversed(type(metric).__mro__) for method in vars(base).values()]
    declared = [vars(method).get(_DECLARED, ()) for method in methods if hasattr(method, "__wrapped__")]
    return _operations([attr for attrs in declared for attr in attrs])


def _note_progress(metric: Any, awaits_compute: bool) -> None:
    if isinstance(state := vars(metric).get("_rank_state"), State):
        state.awaits_compute = awaits_compute


@contextmanager
def _reduced(metric: Any, operations: Mapping[str, str], doing: str) -> Iterator[None]:
    # The decorators also work on ignite's own base, which has neither a group nor an identity.
    identity = vars(metric).get("_identity")
    is_ours = isinstance(identity, Identity)
    channel = channel_of(metric._group if is_ours else None)
    # A decorated method that calls another must not add the totals up again.
    outer = vars(metric).get(_BEING_REDUCED, set())
    operations = {name: how for name, how in operations.items() if name not in outer}
    if channel.size == 1 or not operations:
        yield
        return
    tag = identity.tag(f"{doing} of {identity}") if is_ours else f"{doing} of {type(metric).__name__}"
    with channel.guard(tag):
        own = {name: _attribute(metric, name) for name in operations}
        for name, value in own.items():
            if not isinstance(value, Number | torch.Tensor):
                raise TypeError(f"sync_all_reduce takes numbers and tensors, but {name} is a {type(value)}")
    with naming_the_cure():
        by_rank = channel.gather(tag, map_tensors(torch.Tensor.cpu, own))
    totals = {name: _total(name, [each[name] for each in by_rank], how) for name, how in operations.items()}
    vars(metric).update({name: _placed(total, metric, name) for name, total in totals.items()})
    vars(metric)[_BEING_REDUCED] = outer | own.keys()
    try:
        yield
    finally:
        vars(metric).update(own, **{_BEING_REDUCED: outer})


def _total(name: str, values: Sequence[Any], how: str) -> Any:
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


def _share(metric: Any, name: str, by_rank: Sequence[Any], channel: Channel) -> Any:
    """This rank's part of a saved attribute. On another number of ranks, the total must stay the same."""
    if len(by_rank) == channel.size or _metrics_in(vars(metric).get(name)):
        return by_rank[channel.rank % len(by_rank)]
    if (how := _declared_operations(metric).get(name)) is not None:
        total = _total(name, by_rank, how)
        if channel.rank == 0 or how in ("min", "max"):
            return total
        neutral = int(how == "prod")
        return torch.full_like(total, neutral) if isinstance(total, torch.Tensor) else type(total)(neutral)
    if not _are_settings(by_rank):
        problem = (
            f"{type(metric).__name__} was saved on {len(by_rank)} ranks and is loaded on {channel.size}, "
            f"and no sync_all_reduce says how to combine {name}."
        )
        if len(set(map(digest, by_rank))) > 1:
            raise ValueError(f"{problem} Name it there, or load it on as many ranks as saved it.")
        warnings.warn(f"{problem} Each rank takes all of it, which is wrong if it adds up.", stacklevel=1)
    return by_rank[0]


def _are_settings(values: Sequence[Any]) -> bool:
    """Equal on all sides, and of a kind in which nothing adds up."""
    is_inert = all(leaf is None or isinstance(leaf, str | bool) for _, leaf in leaves(values))
    return is_inert and all(value == values[0] for value in values)


def _attribute(metric: Any, name: str) -> Any:
    if name not in vars(metric):
        raise ValueError(f"{type(metric).__name__} has no attribute {name!r}. Set it in reset.")
    return vars(metric)[name]


def _metrics_in(tree: Any) -> list[tuple[Any, Any]]:
    return [(keys, each) for keys, each in leaves(tree) if isinstance(each, IgniteMetric)]


def _unboxed(value: Any) -> Any:
    return list(value) if isinstance(value, deque | set) else value


def _as_saved(leaf: Any) -> Any:
    return None if isinstance(leaf, IgniteMetric) else leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


def _restored(current: Any, saved: Any, device: torch.device) -> Any:
    """A copy of the saved value, in the kind of container and on the device that the attribute has."""
    if _metrics_in(current):
        return map_leaves(
            lambda own, kept: own if isinstance(own, IgniteMetric) else _restored(own, kept, device),
            current,
            saved,
        )
    place = current.device if isinstance(current, torch.Tensor) else device
    saved = map_tensors(lambda tensor: tensor.to(place), copy.deepcopy(saved))
    if saved is None or not isinstance(current, MutableMapping | deque | set):
        return saved
    container: Any = copy.copy(current)
    container.clear()
    (container.extend if isinstance(container, deque) else container.update)(saved)
    return container


def _placed(total: Any, metric: Any, name: str) -> Any:
    own = vars(metric)[name]
    return map_tensors(lambda tensor: tensor.to(getattr(own, "device", metric._device)), total)
