"""The benchmark of speed has a small and a large row for every exported metric. Nothing is timed here."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest

import instep.metrics

FOLDER = Path(__file__).parents[1] / "benchmarks" / "speed"


@pytest.fixture
def table(monkeypatch):
    for peer in "torchmetrics", "torcheval", "sklearn", "scipy":
        pytest.importorskip(peer)
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module("table")
    # Their names are too plain to leave in the way of other tests.
    own = {path.stem for path in FOLDER.iterdir()} - {"__main__"}
    for name in [name for name in sys.modules if name.partition(".")[0] in own]:
        del sys.modules[name]


def test_no_metric_is_missing(table):
    assert table.missing_from(table.all_rows("cpu")) == []


def test_each_size_needs_a_row(table):
    rows = [row for row in table.all_rows("cpu") if (row.metric, row.size) != ("MeanError", "large")]
    assert table.missing_from(rows) == ["MeanError (large)"]


def test_a_new_metric_stops_the_run(table, monkeypatch):
    monkeypatch.setattr(instep.metrics.nlp, "Meteor", instep.metrics.Bleu, raising=False)
    monkeypatch.setattr(instep.metrics.nlp, "__all__", [*instep.metrics.nlp.__all__, "Meteor"])
    monkeypatch.setattr(sys, "argv", ["speed", "--only", "Bleu"])
    with pytest.raises(SystemExit, match=r"no row: Meteor \(large\), Meteor \(small\)"):
        runpy.run_path(str(FOLDER / "__main__.py"), run_name="__main__")
