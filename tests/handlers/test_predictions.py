"""`Predictions` has a row for each sample, once and in order, or says why it cannot."""

import io
import math
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from instep.distributed import eval_loader, local, world
from instep.handlers import Checkpoint, Predictions, TextLog, Validation, evaluate
from instep.metrics import Average

from helpers import error_of, exchanges_so_far, mine, on_device

pytestmark = pytest.mark.filterwarnings("error")
on_several = pytest.mark.ranks(min_size=2)

CASES = [{"at": n, "id": f"case {n}", "x": torch.tensor([n, n / 4])} for n in range(7)]
COLUMNS = {"case": "id", "x": "x"}
WITH_INDEX = {"index": "at", **COLUMNS}
NEEDS_INDEX = 'Give it a column named "index"'


class Stream(IterableDataset):
    def __init__(self, count=7):
        self.count = count

    def __iter__(self):
        return iter(CASES[: self.count])


def expected(numbers=range(7)):
    return {"index": [*numbers], "case": [f"case {n}" for n in numbers], "x": [[n, n / 4] for n in numbers]}


def plain(table):
    return {name: np.array(values).tolist() for name, values in table.items()}


def attached(columns=COLUMNS, step=lambda engine, batch: batch, **options):
    evaluator, predictions = Engine(step), Predictions(columns, **options)
    predictions.attach(evaluator)
    return evaluator, predictions


def evaluated(loader, *args, **options):
    evaluator, predictions = attached(*args, **options)
    evaluate(evaluator, loader)
    return plain(predictions.table)


def fed(columns, outputs):
    predictions = Predictions(columns)
    for output in outputs:
        predictions.update(output)
    return predictions


def column_of(*batches):
    return fed({"a": 0}, ((batch,) for batch in batches)).compute()["a"]


def only(batch, keep):
    return {key: [v for v, at in zip(batch[key], batch["at"], strict=True) if keep(int(at))] for key in batch}


@pytest.mark.parametrize("batch_size", [1, 3, 8])
@pytest.mark.parametrize("data", [CASES, Stream()], ids=["map", "stream"])
def test_the_data_sets_order_attached_and_by_hand(ranks, data, batch_size):
    def job():
        loader = eval_loader(data, batch_size)
        return evaluated(loader), plain(fed(COLUMNS, loader).compute())

    assert ranks.run(job) == [(expected(), expected())] * ranks.size


def test_only_compute_communicates_and_it_keeps_the_rows(ranks):
    def job():
        before, (_, predictions) = exchanges_so_far(), attached(WITH_INDEX)
        predictions.update(only(next(iter(DataLoader(CASES, 7))), lambda at: at == world().rank))
        exchanges, first = exchanges_so_far() - before, plain(predictions.compute())
        predictions.update(CASES[6:])
        second = plain(predictions.compute())
        predictions.reset()
        return exchanges, first, second, plain(predictions.compute())

    own = range(ranks.size)
    assert ranks.run(job) == [(0, expected(own), expected([*own, 6]), expected([]))] * ranks.size


@pytest.mark.parametrize("count", [1, 7])
def test_a_shuffled_and_padded_sampler_gives_each_sample_once(ranks, count):
    def job():
        sampler = DistributedSampler(CASES[:count], world().size, world().rank)
        evaluator, predictions = attached(WITH_INDEX)
        evaluator.run(DataLoader(CASES[:count], 2, sampler=sampler))
        return plain(predictions.table)

    assert ranks.run(job) == [expected(range(count))] * ranks.size


def padded(drop_last=False):
    return DataLoader(
        CASES, 2, sampler=DistributedSampler(CASES, world().size, world().rank, drop_last=drop_last)
    )


@pytest.mark.parametrize("build", [padded, lambda: DataLoader(CASES, 2)], ids=["padded", "all on each rank"])
def test_repeats_get_no_warning_where_only_predictions_sees_them(ranks, build):
    def job():
        evaluator, predictions = attached(WITH_INDEX)
        TextLog(io.StringIO()).attach(evaluator)
        evaluate(evaluator, build())
        return plain(predictions.table)

    assert ranks.run(job) == [expected()] * ranks.size


@on_several
@pytest.mark.parametrize(
    ("drop_last", "attach", "verb"),
    [
        (True, lambda engine: None, "drops"),
        (False, lambda engine: Average(lambda output: 1.0).attach(engine, "mean"), "repeats"),
        (False, lambda engine: engine.on(Events.ITERATION_COMPLETED)(lambda: None), "repeats"),
    ],
    ids=["lost samples", "a metric", "a handler"],
)
def test_a_sampler_that_may_do_harm_beside_predictions_is_told_of(ranks, drop_last, attach, verb):
    def job():
        evaluator, _ = attached(WITH_INDEX)
        attach(evaluator)
        evaluate(evaluator, padded(drop_last))

    with pytest.warns(UserWarning, match=f"DistributedSampler {verb}"):
        ranks.run(job)


def test_a_stream_that_is_longer_than_the_last_runs_is_told_of(ranks):
    def job(count):
        evaluator, predictions = attached()
        evaluator.run(eval_loader(Stream(world().size), 1))
        evaluator.run(eval_loader(Stream(count), 1))
        return plain(predictions.table)

    assert ranks.run(job, ranks.size) == [expected(range(ranks.size))] * ranks.size
    with pytest.warns(UserWarning, match="lacks rows, since the engine stopped after 1 steps"):
        ranks.run(job, 7)


def test_a_stream_that_is_shorter_than_the_last_runs_is_told_of_if_rows_are_counted():
    (counting, _), (indexed, predictions) = attached(), attached(WITH_INDEX)
    for evaluator in counting, indexed:
        evaluator.run(DataLoader(Stream()), max_epochs=2)
    indexed.run(DataLoader(Stream(3)))
    assert plain(predictions.table) == expected(range(3))
    with pytest.warns(UserWarning, match="has samples twice"):
        counting.run(DataLoader(Stream(3)))


def test_a_length_that_the_user_gives_costs_no_batch():
    (evaluator, _), batches = attached(), iter(DataLoader(CASES))
    for _ in range(2):
        evaluator.run((batch for batch in batches), epoch_length=2)
    assert next(batches)["at"] == 4


@on_several
@pytest.mark.parametrize("sharded", [False, True], ids=["another loader", "sharded"])
def test_without_positions_it_needs_an_index(ranks, sharded):
    def job():
        own = mine([CASES[4:], CASES[:4]], [])
        loader = eval_loader(own, 2, sharded=True) if sharded else DataLoader(own, 2)
        return error_of(evaluated, loader), evaluated(loader, WITH_INDEX)

    for error, table in ranks.run(job):
        assert NEEDS_INDEX in error
        assert table == expected()


def test_an_index_of_strings_sorts_the_rows(ranks):
    def job():
        return plain(fed({"index": "id", "at": "at"}, [CASES[::-1][world().rank :: world().size]]).compute())

    assert ranks.run(job) == [{"index": expected()["case"], "at": [*range(7)]}] * ranks.size


@on_several
def test_an_index_that_each_rank_counts_for_itself_is_refused(ranks):
    def job():
        output = (range(9), [f"{world().rank}.{n}" for n in range(9)])
        return error_of(fed({"index": 0, "case": 1}, [output]).compute)

    assert all("the index 0 that differ in 'case'" in error for error in ranks.run(job))


@on_several
def test_a_repeat_may_differ_by_rounding_and_one_that_differs_more_is_told_of(ranks):
    def job(other):
        output = mine([([5], [[1.0, 0.0, math.nan, math.inf]]), ([5], [[1.0, other, math.nan, math.inf]])])
        return str(plain(fed({"index": 0, "x": 1}, [output] if output else []).compute()))

    first = ["{'index': [5], 'x': [[1.0, 0.0, nan, inf]]}"] * ranks.size
    assert ranks.run(job, 1e-7) == first
    with pytest.warns(UserWarning, match="the index 5 that differ in 'x', and keeps only the first"):
        assert ranks.run(job, 0.5) == first


def test_a_step_that_drops_samples_needs_an_index_unless_it_drops_whole_batches(ranks):
    def job():
        def without(*dropped):
            return lambda _, batch: only(batch, lambda at: at not in dropped)

        loader = eval_loader(CASES, 2)
        error = error_of(evaluated, loader, COLUMNS, without(2))
        return error, evaluated(loader, WITH_INDEX, without(2)), evaluated(loader, COLUMNS, without(2, 3))

    for error, by_index, by_position in ranks.run(job):
        assert "fewer rows than the batch has samples (2, from position 2)" in error
        assert (by_index, by_position) == (expected([0, 1, 3, 4, 5, 6]), expected([0, 1, 4, 5, 6]))


def test_by_hand_a_batch_may_come_in_parts_and_a_bad_update_changes_nothing(ranks):
    def job():
        predictions, errors = Predictions(COLUMNS), set()
        for batch in eval_loader(CASES, 3, collate_fn=list):
            for sample in batch:
                errors.add(error_of(predictions.update, [sample] * 4)[:37])
                predictions.update([sample])
                errors.add(error_of(predictions.update, [sample | {"x": None}])[:37])
        return errors, plain(predictions.compute())

    results = ranks.run(job)
    assert results[0][0] == {"ValueError: Predictions got more rows", "TypeError: Predictions' column 'x' mu"}
    assert [table for _, table in results] == [expected()] * ranks.size


@pytest.mark.parametrize("short", [0, 1], ids=["first", "last"])
def test_by_hand_a_batch_that_stays_short_is_an_error(short):
    batches = enumerate(eval_loader(CASES[:4], 2, collate_fn=list))
    with pytest.raises(ValueError, match="fewer rows"):
        fed(COLUMNS, (batch[1:] if number == short else batch for number, batch in batches)).compute()


def test_loading_ahead_is_an_error(ranks):
    def ahead(loader):
        waiting = []
        for batch in loader:
            yield from waiting
            waiting = [batch]
        yield from waiting

    errors = ranks.run(lambda: error_of(evaluated, ahead(eval_loader(CASES, 1))))
    assert all(NEEDS_INDEX in error for error in errors)


def test_another_loops_positions_are_not_taken():
    for _ in eval_loader(CASES, 5):
        assert evaluated(DataLoader(CASES, 2)) == expected()


@pytest.mark.parametrize(
    ("shuffle", "dropped", "cause"), [(True, None, "may not keep"), (False, 6, "7 samples gave 6 rows")]
)
def test_a_lone_rank_warns_where_counting_gives_no_positions(shuffle, dropped, cause):
    with pytest.warns(UserWarning, match=f"only counts the rows, and .*{cause}"):
        evaluated(DataLoader(CASES, 2, shuffle), COLUMNS, lambda _, b: only(b, lambda at: at != dropped))


def test_a_local_group_keeps_this_ranks_rows(ranks):
    tables = ranks.run(lambda: evaluated(eval_loader(CASES, 1), group=local()))
    assert tables == [expected(range(rank, 7, ranks.size)) for rank in range(ranks.size)]


def test_each_validation_makes_a_new_table(ranks):
    def job():
        trainer, tables = Engine(lambda *_: None), []
        evaluator, predictions = attached({"x": lambda batch: batch["at"] * trainer.state.epoch})
        Validation(evaluator, eval_loader(CASES[:3], 1)).attach(trainer)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: tables.append(plain(predictions.table)))
        trainer.run([0], max_epochs=2)
        return tables

    tables = [{"index": [0, 1, 2], "x": x} for x in ([0, 1, 2], [0, 2, 4])]
    assert ranks.run(job) == [tables] * ranks.size


def test_an_evaluation_that_raises_leaves_no_table_and_no_rows_for_the_next(ranks):
    def job():
        failing = []
        evaluator, predictions = attached(step=lambda _, batch: 1 / 0 if batch["id"] == failing else batch)
        evaluate(evaluator, eval_loader(CASES, 1))
        failing.append("case 5")
        errors = error_of(evaluate, evaluator, eval_loader(CASES, 1)), error_of(lambda: predictions.table)
        evaluate(evaluator, eval_loader(CASES[:2], 1))
        return *errors, plain(predictions.table)

    for failure, no_table, table in ranks.run(job):
        assert "ZeroDivisionError" in failure
        assert "has no table" in no_table
        assert table == expected(range(2))


def test_a_stopped_evaluation_keeps_its_rows(ranks):
    def job(stop):
        evaluator, predictions = attached()
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, stop)
        evaluate(evaluator, eval_loader(CASES, 1))
        return error_of(lambda: predictions.table) is None, plain(predictions.compute())

    assert ranks.run(job, Engine.terminate_epoch) == [(True, expected(range(ranks.size)))] * ranks.size
    with pytest.warns(UserWarning, match="terminated before its epoch ended"):
        assert ranks.run(job, Engine.terminate) == [(False, expected(range(ranks.size)))] * ranks.size


def test_an_exception_that_the_engine_swallows_is_told_of():
    evaluator, predictions = attached(step=lambda _, batch: 1 / 0 if batch["at"] == 2 else batch)
    evaluator.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: None)
    with pytest.warns(UserWarning, match="saw only 2 of this epoch's steps"):
        evaluate(evaluator, eval_loader(CASES, 1))
    assert plain(predictions.table) == expected(range(2))


def test_an_epoch_that_was_resumed_half_way_is_told_of(tmp_path):
    def train(failing_step):
        trainer, _ = attached(WITH_INDEX, lambda e, b: 1 / 0 if e.state.iteration == failing_step else b)
        checkpoint = Checkpoint({"trainer": trainer}, tmp_path, resume=True)
        checkpoint.attach(trainer, event=Events.ITERATION_COMPLETED(once=3))
        trainer.run(DataLoader(CASES))

    assert "ZeroDivisionError" in error_of(train, 5)
    with pytest.warns(UserWarning, match="saw only 4 of this epoch's steps"):
        train(None)


def test_reused_buffers_and_tensors_that_need_grad(ranks):
    def job():
        tensor, array, words, weight = on_device([0.0]), np.zeros(1), [""], on_device(2.0).requires_grad_()

        def step(engine, batch):
            array[0], words[0] = int(batch["at"]), batch["id"][0]
            return tensor.copy_(batch["at"]), array, words, batch["at"] * weight

        return evaluated(eval_loader(CASES[:6], 1), dict(zip("abcd", range(4), strict=True)), step)

    numbers, words = [*range(6)], expected(range(6))["case"]
    table = {"index": numbers, "a": numbers, "b": numbers, "c": words, "d": [0, 2, 4, 6, 8, 10]}
    assert ranks.run(job) == [table] * ranks.size


def test_the_type_of_a_column_holds_the_values_of_all_ranks(ranks):
    def job():
        batches = eval_loader([(True, 1), (2, 2), (3, 0.5)], 1, collate_fn=lambda s: [*zip(*s, strict=True)])
        return repr(fed({"whole": 0, "real": 1}, batches).compute())

    table = {"index": np.arange(3), "whole": np.array([1, 2, 3]), "real": np.array([1, 2, 0.5])}
    assert ranks.run(job) == [repr(table)] * ranks.size


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["a", 1], "has strings for some samples, and int64 for others"),
        ([[1], [1, 2]], "Pad the values"),
        ([2**53 + 1, 0.5], "No type holds both exactly"),
        ([{"p": 1}, {"q": 1}], "the same keys in every batch"),
    ],
)
def test_values_that_fit_no_one_column_are_an_error_on_all_ranks(ranks, values, words):
    errors = ranks.run(lambda: error_of(evaluated, eval_loader(values, 1, collate_fn=list), {"a": list}))
    assert all(words in error for error in errors)


@on_several
def test_ranks_with_different_columns_are_told(ranks):
    errors = ranks.run(lambda: error_of(Predictions({mine(["a"], "b"): 0}).compute))
    assert all("rank 0: Predictions(['a'])" in error for error in errors)


Side = Enum("Side", {"LEFT": "left"}, type=str)


@pytest.mark.parametrize(
    ("batches", "values"),
    [
        ([torch.tensor([0.1], dtype=torch.bfloat16)], np.float32([0.10009765625])),
        ([np.float16([0.5])], np.float32([0.5])),
        ([np.array([1], ">i2")], np.int16([1])),
        ([np.uint64([2**64 - 1])], np.uint64([2**64 - 1])),
        ([[0.1], (0.2,)], np.array([0.1, 0.2])),
        ([[torch.tensor(True), torch.tensor(False)]], np.array([True, False])),
        ([torch.tensor([0, 3]).to_sparse()], np.array([0, 3])),
        ([torch.ones(0, 5), [], range(2)], np.arange(2)),
        ([np.array(["a"]), [Path("b"), Side.LEFT, "c\0"]], ["a", "b", "left", "c\0"]),
        ([[[1, 2]], [np.array([3, 4])]], [np.array([1, 2]), np.array([3, 4])]),
    ],
    ids=lambda value: "",
)
def test_kinds_of_values(batches, values):
    assert repr(column_of(*batches)) == repr(values)


def test_a_last_batch_of_one_may_be_squeezed():
    assert evaluated(eval_loader(CASES, 3), {"a": lambda b: b["at"].squeeze()})["a"] == [*range(7)]


def test_a_dict_gives_a_column_for_each_key():
    outputs = [({"a": [1], "b": {0: [2]}},), ([{"b": {0: 4}, "a": 3}],)]
    assert plain(fed({"m": 0}, outputs).compute()) == {"index": [0, 1], "m/a": [1, 3], "m/b/0": [2, 4]}


@pytest.mark.parametrize(
    ("columns", "output", "words"),
    [
        ({"a": "b"}, {"c": [1]}, "column 'a' is the key 'b', but the output has the keys"),
        ({"a": 0, "b": 1}, ([1], [1, 2]), "have the lengths {'a': 1, 'b': 2}"),
        ({"a": 0, "loss": 1}, ([1, 2], torch.tensor(0.5)), "'loss' needs a value for each sample"),
        ({"a": 0}, ("word",), "'a' needs a value for each sample"),
        ({"a": 0}, ([1j],), "must have real numbers, bools or strings"),
        ({"a": 0}, ([b"a"],), "must have real numbers, bools or strings"),
        ({"a": 0}, (np.ma.masked_equal([1, 2], 1),), "mask would be lost"),
        ({"a": 0}, ([["a", "b"]],), "Join a sample's strings"),
        ({"a": 0}, ([[1], [1, 2]],), "Pad them"),
        ({"a": 0}, ([2**63],), "beyond int64"),
        ({"a": 0}, ([2**60 + 1, 0.5],), "integers that no float holds"),
        ({"a": 0}, (["\udcff"],), "no character"),
        ({"a": 0}, ([{"p": 1}, {"q": 1}],), "their keys differ"),
        ({"a": 0}, ({},), "empty dict"),
        ({"a": 0, "a/b": 1}, ({"b": [1]}, [1]), "two columns named 'a/b'"),
        ({"index": 0}, ([0.5],), "one integer or string for each sample, got float64"),
    ],
)
def test_a_bad_output_is_named(columns, output, words):
    assert words in error_of(Predictions(columns).update, output)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((["a"],), "must be a dict"),
        (({0: 0},), "must be a dict"),
        (({},), "at least one"),
        (({"a": None},), "column 'a' must be a key"),
        (({"a": 0}, "cases.txt"), "must end in one of .csv, .jsonl, .parquet"),
        (({"a": 0}, 1), "path must be a string"),
    ],
)
def test_a_bad_argument_is_named(arguments, words):
    assert words in error_of(Predictions, *arguments)


def test_attaching_twice_is_refused():
    evaluator, predictions = attached()
    assert "already" in error_of(predictions.attach, evaluator)


def test_pandas_takes_the_table():
    import pandas

    output = torch.eye(2, dtype=torch.bfloat16), torch.tensor([True, False]), ["a", "b"], torch.ones(2, 1, 3)
    frame = pandas.DataFrame(fed(dict(zip("abcd", range(4), strict=True)), [output]).compute())
    assert plain({name: frame[name].tolist() for name in frame}) == {
        "index": [0, 1],
        "a": [[1, 0], [0, 1]],
        "b": [True, False],
        "c": ["a", "b"],
        "d": [[[1, 1, 1]]] * 2,
    }


@pytest.mark.slow
def test_monais_evaluator_with_its_lists_of_meta_tensors():
    pytest.importorskip("monai")
    from monai.data import Dataset, MetaTensor
    from monai.engines import SupervisedEvaluator

    images = [MetaTensor(torch.full((1, 2), float(n)), meta={"file": f"{n}.nii"}) for n in range(3)]
    loader = eval_loader(Dataset([{"image": each, "label": each} for each in images]), 2)
    evaluator = SupervisedEvaluator("cpu", loader, torch.nn.Identity(), postprocessing=lambda sample: sample)
    predictions = Predictions({"p": "pred", "file": lambda out: [s["image"].meta["file"] for s in out]})
    predictions.attach(evaluator)
    evaluate(evaluator, loader)
    table = {"index": [0, 1, 2], "p": [[[n, n]] for n in range(3)], "file": ["0.nii", "1.nii", "2.nii"]}
    assert plain(predictions.table) == table
