"""The contract of a metric, as a test that any metric can be put through."""

import io
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..common.nested import map_tensors
from ..common.results import Interval, Slices
from ..distributed import launch, world
from ..metrics.analysis.verification import check_rows

if TYPE_CHECKING:
    from .ranks import Ranks

_THREAD_WORLDS = (2, 3, 5)
_MOST_ROWS_VERIFIED = 64
_Factory = Callable[[], Any]
_Batches = list[Any]


def check_metric(
    make_metric: _Factory, output: Any, *, expected: Any = None, ranks: "Ranks | None" = None
) -> Any:
    """Asserts that a metric gives the same bits however its samples arrive, and returns that result.

    >>> from instep.metrics import MeanAbsoluteError
    >>> check_metric(MeanAbsoluteError, ([0, 0, 0, 0], [1, 2, 3, 6]), expected=3)
    3.0

    It computes the metric from one batch of all the samples, and then demands the same result:

    - at other batch sizes, and with the samples shuffled;
    - on ranks with uneven shares, and on ranks with no samples;
    - after repeated calls of ``compute``, and after ``reset``;
    - when the input tensors are overwritten after each ``update``;
    - from a state that was saved at another world size.

    If the class sets ``terms_are_per_sample``, it also checks, for up to 64 samples, that a sample's rows in
    the terms of a batch equal the terms of that sample alone.

    Args:
        make_metric: A class or function that builds a new metric when it is called without arguments.
        output: All the samples, at least 2, as one argument of ``update``. That is a tuple such as
            ``(y_pred, y)`` of tensors or lists with an entry for each sample, a dict of them, or one tensor.
        expected: The right result, if it is known. It is compared with ``==``, so ``pytest.approx`` works.
        ranks: The ``ranks`` fixture, to run on its backend and world size. Without it, the ranks are 2, 3
            and 5 threads.

    Raises:
        AssertionError: If a result differs, or the metric raises. The message says in which of these cases.
    """
    columns = list(output.values()) if isinstance(output, Mapping) else output
    samples = len(columns[0] if isinstance(output, tuple | Mapping) else columns)
    if samples < 2:
        raise ValueError(f"check_metric needs at least 2 samples to split, got {samples}")
    rows = list(range(samples))
    shuffled = random.Random(0).sample(rows, samples)

    def alone(job: Callable[..., Any], *args: Any) -> Any:
        return launch(lambda: job(make_metric, *args), backend="threads")[0]

    with _trying("all samples in one batch"):
        result = alone(_compute, [[_take(output, rows)]])
    if expected is not None and not (_same(result, expected) or _equals(result, expected)):
        raise AssertionError(f"The result is {result!r}, but {expected!r} was expected")

    def check(scenario: str, run: Callable[..., Sequence[Any]], *args: Any) -> None:
        with _trying(scenario):
            by_rank = run(*args)
        for rank, got in enumerate(by_rank):
            if not _same(got, result):
                raise AssertionError(f"With {scenario}, rank {rank} got {got!r}. One batch gives {result!r}.")

    def batches(indices: Sequence[int], size: int) -> _Batches:
        return [_take(output, indices[start : start + size]) for start in range(0, len(indices), size)]

    def check_alone(scenario: str, job: Callable[..., Any], *args: Any) -> None:
        check(scenario, lambda: [alone(job, *args)])

    check_alone("batches of 1", _compute, [batches(rows, 1)])
    check_alone("batches of 7", _compute, [batches(rows, 7)])
    check_alone("shuffled samples", _compute, [batches(shuffled, 3)])
    check_alone("a reset before the samples", _compute_after_reset, batches(rows[:1], 1), batches(rows, 7))
    check_alone("inputs that are overwritten after update", _compute_with_reused_buffers, batches(rows, 7))
    with _trying("terms_are_per_sample = True"):
        some = shuffled[:_MOST_ROWS_VERIFIED]
        alone(lambda make: check_rows(make(), _take(output, some), batches(some, 1), _same))

    def check_world(size: int, run: Callable[..., list[Any]]) -> None:
        def dealt(indices: Sequence[int], shares: Sequence[int]) -> list[_Batches]:
            owners = random.Random(1).choices(range(size), shares, k=len(indices))
            return [
                batches([i for i, owner in zip(indices, owners, strict=True) if owner == r], 5)
                for r in range(size)
            ]

        uneven, last_only = range(1, size + 1), [0] * (size - 1) + [1]
        first, second = shuffled[: samples // 2], shuffled[samples // 2 :]
        check(f"uneven shares on {size} ranks", run, _compute, make_metric, dealt(shuffled, uneven))
        check(f"all samples on the last of {size} ranks", run, _compute, make_metric, dealt(rows, last_only))
        scenario = f"compute called before the last update and twice after it, on {size} ranks"
        check(scenario, run, _compute_repeatedly, make_metric, dealt(first, uneven), dealt(second, uneven))
        with _trying(f"a state saved on {size} ranks"):
            saved = run(_save, make_metric, dealt(first, uneven))
            saved_alone = alone(_save, [batches(first, 5)])
        for state in (saved[0], saved[-1]):
            check_alone(
                f"a state saved on {size} ranks and loaded on 1", _resume, state, [batches(second, 5)]
            )
        scenario = f"a state saved on 1 rank and loaded on {size}"
        check(scenario, run, _resume, make_metric, saved_alone, dealt(second, uneven))

    if ranks is not None:
        check_world(ranks.size, ranks.run)
    for size in _THREAD_WORLDS if ranks is None else ():
        check_world(
            size, lambda job, *args, size=size: launch(lambda: job(*args), backend="threads", nprocs=size)
        )
    return result


@contextmanager
def _trying(scenario: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"With {scenario}, the metric raised: {error}") from error


def _take(output: Any, indices: Sequence[int]) -> Any:
    if isinstance(output, Mapping):
        return {key: _take(column, indices) for key, column in output.items()}
    if isinstance(output, tuple):
        return tuple(_take(column, indices) for column in output)
    return [output[index] for index in indices] if isinstance(output, list) else output[list(indices)]


def _fed(metric: Any, by_rank: list[_Batches]) -> Any:
    for batch in by_rank[world().rank]:
        metric.update(map_tensors(lambda tensor: tensor.to(world().device), batch))
    return metric


def _compute(make_metric: _Factory, by_rank: list[_Batches]) -> Any:
    return _fed(make_metric(), by_rank).compute()


def _compute_after_reset(make_metric: _Factory, forgotten: _Batches, batches: _Batches) -> Any:
    metric = _fed(make_metric(), [forgotten])
    metric.reset()
    return _fed(metric, [batches]).compute()


def _compute_with_reused_buffers(make_metric: _Factory, batches: _Batches) -> Any:
    metric = make_metric()
    for batch in map_tensors(lambda tensor: tensor.detach().clone(), batches):
        metric.update(batch)
        map_tensors(torch.Tensor.zero_, batch)
    return metric.compute()


def _compute_repeatedly(make_metric: _Factory, first: list[_Batches], second: list[_Batches]) -> Any:
    metric = _fed(make_metric(), first)
    metric.compute()
    _fed(metric, second).compute()
    return metric.compute()


def _save(make_metric: _Factory, by_rank: list[_Batches]) -> bytes:
    torch.save(_fed(make_metric(), by_rank).state_dict(), file := io.BytesIO())
    return file.getvalue()


def _resume(make_metric: _Factory, saved: bytes, by_rank: list[_Batches]) -> Any:
    metric = make_metric()
    metric.load_state_dict(torch.load(io.BytesIO(saved), weights_only=True))
    return _fed(metric, by_rank).compute()


def _same(a: Any, b: Any) -> bool:
    """Equal types and values, where NaN is the same as NaN."""
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.dtype == b.dtype and a.shape == b.shape and _same(a.tolist(), b.tolist())
    if isinstance(a, Interval) and isinstance(b, Interval):
        return _same(vars(a), vars(b))
    if isinstance(a, Slices) and isinstance(b, Slices) and a.num_samples != b.num_samples:
        return False
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and type(a) is type(b):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is type(b) and (_equals(a, b) or bool(a != a and b != b))


def _equals(result: Any, expected: Any) -> bool:
    result, expected = map_tensors(torch.Tensor.tolist, (result, expected))
    return bool(np.all(result == expected))
