import time

import pytest
import torch
from ignite.engine import Engine, Events

from instep.metrics import Frequency
from instep.metrics.general import frequency

from helpers import error_of, mine, on_device


@pytest.fixture
def advance(monkeypatch):
    """Moves a clock that otherwise stands still."""
    now = [0]
    monkeypatch.setattr(frequency, "perf_counter_ns", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds * 10**9)


def test_items_of_all_ranks_over_the_longest_time(ranks):
    def job():
        start = time.perf_counter()
        metric = Frequency()
        after_reset, shortest = time.perf_counter(), 0.0
        for items in mine([[100, 200], [700]], []):
            time.sleep(0.01)
            shortest = time.perf_counter() - after_reset
            metric.update(on_device(items))
        longest = time.perf_counter() - start
        return metric.compute(), shortest, longest

    rates, shortest, longest = zip(*ranks.run(job), strict=True)
    items = 300 if ranks.size == 1 else 1000
    assert len(set(rates)) == 1
    assert items / max(longest) <= rates[0] <= items / max(shortest)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Events.ITERATION_COMPLETED, [0, 2, 6] * 2),
        (Events.ITERATION_COMPLETED(every=2), [None, 2, 2, 0, 0, 6]),
    ],
)
def test_writes_the_rate_of_the_epoch_so_far(advance, event, expected):
    engine, seen = Engine(lambda _, items: advance(2) or items), []
    Frequency().attach(engine, "rate", event_name=event)
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append(engine.state.metrics.get("rate"))
    )
    engine.run([0, 10, 30], max_epochs=2)
    assert repr(seen) == repr(expected)


def test_time_between_saving_and_loading_does_not_count(advance):
    first, second = Frequency(), Frequency()
    advance(3)
    first.update(10)
    state = first.state_dict()
    advance(1000)
    second.load_state_dict(state)
    advance(1)
    second.update(20)
    assert second.compute() == 7.5


def test_detach_leaves_nothing_behind():
    engine, metric = Engine(lambda _, batch: batch), Frequency()
    metric.attach(engine, "rate")
    assert metric.is_attached(engine)
    metric.detach(engine)
    assert not any(engine._event_handlers.values())


def test_bad_input():
    metric = Frequency()
    assert error_of(metric.compute).startswith("NotComputableError")
    assert "must be one number, got a tensor of shape (2,)" in error_of(metric.update, torch.ones(2))
    metric.update(-3)
    assert "negative or not finite, such as -3" in error_of(metric.compute)
