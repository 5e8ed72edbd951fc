"""The files of `Predictions`: the same at any world size, exact, harmless, and whole or not there."""

import csv
import errno
import json
import math
import os
import sys
import tempfile
import tracemalloc
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import eval_loader, local, world
from instep.handlers import Predictions, Validation, evaluate

from helpers import error_of

pytestmark = pytest.mark.filterwarnings("error")
with_pyarrow = pytest.mark.ranks(backends=["gloo", "threads"])

CASES = [
    {"id": 'a, "b"\nc', "p": torch.tensor([0.1, math.nan]), "ok": True},
    {"id": "=1+1", "p": torch.tensor([math.inf, -math.inf]), "ok": False},
    {"id": "né", "p": torch.tensor([-0.0, 3.0]), "ok": True},
]
COLUMNS = {"case": "id", "p": "p", "ok": "ok"}
TEXTS = {
    "cases.csv": """"index","case","p/0","p/1","ok"
0,"a, ""b""
c",0.10000000149011612,nan,True
1,"'=1+1",inf,-inf,False
2,"né",-0.0,3.0,True
""",
    "cases.jsonl": r"""{"index": 0, "case": "a, \"b\"\nc", "p": [0.10000000149011612, "NaN"], "ok": true}
{"index": 1, "case": "=1+1", "p": ["Infinity", "-Infinity"], "ok": false}
{"index": 2, "case": "n\u00e9", "p": [-0.0, 3.0], "ok": true}
""",
}


def evaluator_for(path, step=lambda engine, batch: batch, **options):
    Predictions(COLUMNS, path, **options).attach(evaluator := Engine(step))
    return evaluator


def write(path, columns, outputs):
    predictions = Predictions(columns, path)
    for output in outputs:
        predictions.update(output)
    return predictions.compute()


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", TEXTS)
def test_rank_0_alone_writes_the_same_bytes_at_any_world_size(ranks, tmp_path, name):
    ranks.run(lambda: evaluate(evaluator_for(tmp_path / str(world().rank) / name), eval_loader(CASES, 1)))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "0", tmp_path / "0" / name]
    assert (tmp_path / "0" / name).read_bytes() == TEXTS[name].encode()


@with_pyarrow
def test_parquet_keeps_types_and_values(ranks, tmp_path):
    import pyarrow as arrow
    import pyarrow.parquet

    ranks.run(lambda: evaluate(evaluator_for(tmp_path / "cases.parquet"), eval_loader(CASES, 1)))
    table = pyarrow.parquet.read_table(tmp_path / "cases.parquet")
    assert table.schema.types == [arrow.int64(), arrow.string(), arrow.list_(arrow.float32()), arrow.bool_()]
    rows = [{"index": n, "case": c["id"], "p": c["p"].tolist(), "ok": c["ok"]} for n, c in enumerate(CASES)]
    assert repr(table.to_pylist()) == repr(rows)


def test_values_of_several_dimensions_and_of_none(tmp_path):
    import pyarrow.parquet

    for name in ("a.csv", "a.jsonl", "a.parquet"):
        write(tmp_path / name, {"m": 0, "none": 1}, [(torch.arange(4).view(1, 2, 2), torch.ones(1, 0))])
    assert read_csv(tmp_path / "a.csv") == [["index", "m/0/0", "m/0/1", "m/1/0", "m/1/1"], [*"00123"]]
    row = {"index": 0, "m": [[0, 1], [2, 3]], "none": []}
    assert json.loads((tmp_path / "a.jsonl").read_text()) == row
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist() == [row]


def test_percent_signs_and_quotes_in_names_and_strings_stay(tmp_path):
    name, texts = '%s "%d" 5%', ["%s", '%(a)s "', "", "\\"]
    for file in ("a.csv", "a.jsonl"):
        write(tmp_path / file, {name: 0}, [(texts,)])
    assert [row[1] for row in read_csv(tmp_path / "a.csv")] == [name, *texts]
    assert [json.loads(line)[name] for line in (tmp_path / "a.jsonl").read_text().splitlines()] == texts


def test_no_rows_give_an_empty_table(tmp_path):
    import pyarrow.parquet

    for name in ("a.csv", "a.jsonl", "a.parquet"):
        write(tmp_path / name, {"x": 0}, [])
    assert (read_csv(tmp_path / "a.csv"), (tmp_path / "a.jsonl").read_text()) == ([["index", "x"]], "")
    assert pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pydict() == {"index": [], "x": []}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_floats_of_any_bits_read_back_exactly(tmp_path, dtype):
    values = torch.randint(256, (8000,), generator=torch.Generator().manual_seed(0)).byte().view(dtype)
    for name in ("a.csv", "a.jsonl"):
        write(tmp_path / name, {"x": 0}, [(values,)])
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    from_json = [float(json.loads(line, parse_constant=pytest.fail)["x"]) for line in lines]
    from_csv = [float(x) for _, x in read_csv(tmp_path / "a.csv")[1:]]
    assert repr(from_json) == repr(from_csv) == repr(values.tolist())


def test_what_a_spreadsheet_would_run_gets_an_apostrophe(tmp_path):
    risky = ["=A1", "+1", "-1", "@SUM(A1)", "\tx", "\r=A1", "\n", "  =A1", "\uff1dA1", "'quoted"]
    safe = ["a=b", "", " a", "007", "x\r=A1"]
    write(tmp_path / "a.csv", {"=name": 0, "number": 1}, [(risky + safe, [-1] * 15)])
    header, *rows = read_csv(tmp_path / "a.csv")
    assert header == ["index", "'=name", "number"]
    assert [row[1:] for row in rows] == [[text, "-1"] for text in [f"'{each}" for each in risky] + safe]


def long_batches(order, length=500):
    """About 1 KB for each row, so that few rows fill the buffers."""
    for start in range(0, len(order), length):
        index = order[start : start + length]
        yield index, [f"{n:>900}" for n in index], index / 8


LONG_COLUMNS = {"index": 0, "text": 1, "x": 2}


@pytest.mark.slow
@pytest.mark.parametrize("deal", ["shuffled", "in stretches"])
def test_more_rows_than_the_buffers_hold(ranks, tmp_path, deal):
    def job():
        rank, size = world().rank, world().size
        if deal == "shuffled":
            own = np.random.default_rng(0).permutation(np.arange(32_000) % 30_000)[rank::size]
        else:
            own = np.array_split(np.arange(30_000), size)[size - 1 - rank]
        write(tmp_path / "long.jsonl", LONG_COLUMNS, long_batches(own))

    ranks.run(job)
    rows = [json.loads(line) for line in (tmp_path / "long.jsonl").read_text().splitlines()]
    assert rows == [{"index": n, "text": f"{n:>900}", "x": n / 8} for n in range(30_000)]


@pytest.mark.slow
def test_memory_does_not_follow_the_rows(tmp_path):
    tracemalloc.start()
    try:
        write(
            tmp_path / "long.jsonl", LONG_COLUMNS, long_batches(np.random.default_rng(0).permutation(60_000))
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "long.jsonl").stat().st_size / 4


def test_a_full_temporary_folder_is_named_and_loses_nothing(tmp_path):
    predictions = Predictions(LONG_COLUMNS, tmp_path / "long.csv")
    first, second = long_batches(np.arange(5001), 5000)
    predictions.update(first)
    with mock.patch.object(tempfile, "TemporaryFile", side_effect=OSError(errno.ENOSPC, "No space")):
        assert "Set TMPDIR" in error_of(predictions.update, second)
    predictions.update(second)
    predictions.compute()
    assert [int(row[0]) for row in read_csv(tmp_path / "long.csv")[1:]] == [*range(5001)]


def test_a_failure_to_write_reaches_all_ranks_and_leaves_the_old_file_and_the_rows(ranks, tmp_path):
    def job():
        predictions = Predictions(COLUMNS, path)
        for batch in eval_loader(CASES, 1):
            predictions.update(batch)
        if world().rank == 0:
            with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space")):
                error = error_of(predictions.compute)
        else:
            error = error_of(predictions.compute)
        left = world().broadcast(world().rank == 0 and [each.read_text() for each in tmp_path.iterdir()])
        predictions.compute()
        return error, left

    (path := tmp_path / "cases.csv").write_text("old")
    for error, left in ranks.run(job):
        assert f"cannot write cases.csv in {tmp_path}: No space" in error
        assert left == ["old"]
    assert path.read_bytes() == TEXTS["cases.csv"].encode()


def test_an_error_in_the_last_rows_leaves_no_file(ranks, tmp_path):
    def job():
        own = long_batches(np.arange(4000)[world().rank :: world().size])
        clashes = np.full(9, 4000), [*"abcdefghi"], np.zeros(9)
        return error_of(write, tmp_path / "long.csv", LONG_COLUMNS, [*own, clashes])

    assert all("the index 4000 that differ in 'text'" in error for error in ranks.run(job))
    assert list(tmp_path.iterdir()) == []


def test_each_evaluation_replaces_the_file_unless_it_is_cut_short(tmp_path):
    evaluator = evaluator_for(tmp_path / "cases.csv")
    evaluate(evaluator, eval_loader(CASES, 1))
    evaluate(evaluator, eval_loader(CASES[2:], 1))
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, Engine.terminate)
    with pytest.warns(UserWarning, match="no table or file"):
        evaluate(evaluator, eval_loader(CASES, 1))
    assert [row[:2] for row in read_csv(tmp_path / "cases.csv")] == [["index", "case"], ["0", "né"]]


@pytest.mark.parametrize("name", ["file/cases.csv", "folder.csv"])
def test_a_bad_path_is_found_before_training_or_evaluating(ranks, tmp_path, name):
    def job():
        trainer, evaluator = Engine(lambda *_: None), evaluator_for(tmp_path / name)
        Validation(evaluator, eval_loader(CASES, 1)).attach(trainer)
        errors = error_of(trainer.run, [0]), error_of(evaluate, evaluator, eval_loader(CASES, 1))
        return errors, trainer.state.iteration, evaluator.state.iteration

    (tmp_path / "file").touch()
    (tmp_path / "folder.csv").mkdir()
    results = ranks.run(job)
    assert all("Predictions cannot write" in error for errors, *_ in results for error in errors)
    assert results[0][1:] == (0, 0)


@pytest.mark.ranks(min_size=2)
def test_lone_ranks_that_share_a_path_are_told(ranks, tmp_path):
    def job(name):
        evaluator = evaluator_for(tmp_path / name.format(world().rank), group=local())
        evaluator.add_event_handler(Events.EPOCH_STARTED, lambda: world().barrier())
        evaluate(evaluator, eval_loader(CASES, 1))

    ranks.run(job, "{}.csv")
    with pytest.warns(UserWarning, match="Give each rank a path of its own"):
        ranks.run(job, "all.csv")


def test_missing_pyarrow_is_told_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install 'instep[parquet]'" in error_of(Predictions, COLUMNS, "cases.parquet")


def test_with_a_path_there_is_no_table():
    assert "Read cases.csv" in error_of(lambda: Predictions(COLUMNS, "cases.csv").table)


def test_a_url(tmp_path):
    import pyarrow.parquet

    write(url := f"memory://{tmp_path.name}/a.parquet", {"x": 0}, [(["a"],)])
    with fsspec.open(url) as file:
        assert pyarrow.parquet.read_table(file).to_pylist() == [{"index": 0, "x": "a"}]
