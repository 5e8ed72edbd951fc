"""The board's traffic does not grow with the world, and its keys are deleted."""

import runpy
import time
from pathlib import Path

import pytest

from instep.distributed import launch, settings, train_loader, world
from instep.distributed.discovery import channel_of

from helpers import error_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::instep.distributed.LateRankWarning")]


def test_no_rank_but_the_reader_pays_for_a_large_world(monkeypatch):
    monkeypatch.syspath_prepend(benchmarks := Path(__file__).parents[3] / "benchmarks")
    measure = runpy.run_path(str(benchmarks / "watchdog.py"))["measure_traffic"]
    monkeypatch.setattr(settings, "_WARNING_SECONDS", 3.0)
    (few, few_reader, *_), (many, many_reader, report, keys) = measure(8, 5), measure(128, 5)
    assert report.count("The job is held up by rank 1. ") == 1
    assert keys == []
    # Looks at the board go by the clock, so their number is not exact. The world is 16 times as large.
    assert many["calls"] < 2 * few["calls"]
    assert many["bytes"] < 2 * few["bytes"]
    assert many_reader["bytes"] > 4 * few_reader["bytes"]


def keys_on_the_board():
    backend = channel_of(None).backend
    if backend.name in ("threads", "xla"):
        return set(backend.board.entries)
    # A file store goes on listing what it has deleted.
    store = backend._link()._meeting.store
    return {key for key in store.list_keys() if store.check([key])}


@pytest.mark.ranks(backends=["gloo", "threads", "xla"], min_size=2)
def test_keys_are_deleted(ranks, reports):
    def fail():
        with channel_of(None).guard("the test"):
            raise ValueError("bad batch")

    def job():
        before = keys_on_the_board()
        list(train_loader(range(40), 5))
        error_of(fail if world().rank == 1 else world().barrier)
        if world().rank == 1:
            reports.block()
        during = keys_on_the_board()
        world().barrier()
        time.sleep(3)
        return during - before, keys_on_the_board() - before

    during, after = ranks.run(job)[1]
    assert {key.partition(".")[0] for key in during} >= {"assumed", "failed", "waiting1", "watchdog"}
    # The ranks that leave first are signing in for the next exchange.
    assert not {key for key in after if key in during}


def test_a_bad_mode_is_named(monkeypatch):
    monkeypatch.setenv("INSTEP_WATCHDOG", "1")
    with pytest.raises(RuntimeError, match="INSTEP_WATCHDOG must be 'on', 'end' or 'off', got '1'"):
        launch(print, backend="threads", nprocs=2)
