"""Intervals and slices in each handler that shows a result, or decides by one."""

import io
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from instep.common.results import Interval, Slices
from instep.distributed import eval_loader, world
from instep.handlers import Checkpoint, EarlyStopping, ProgressBar, TensorBoard, TextLog, Validation, evaluate
from instep.metrics import Accuracy, Bootstrap, BySlice, MetricGroup, MetricsLambda, Weighted

from event_files import images, scalars

pytestmark = pytest.mark.filterwarnings("error")

BLUE = 8, 81, 156
SITES = Slices(
    {"a": Interval(0.5, 0.25, 0.75), "b": math.nan, "c": Interval(0.875, 0.75, 1.0)},
    {"a": 10, "b": 2, "c": 300},
)


def as_attached(name, result):
    """What a wrapper writes to ``state.metrics``."""
    if isinstance(result, Interval):
        return {name: result.value, f"{name}/low": result.low, f"{name}/high": result.high}
    written = {name: result}
    for key, part in result.items() if isinstance(result, dict) else ():
        written |= as_attached(f"{name}/{key}", part)
    return written


def as_group(**members):
    written = {"all": members}
    for name, result in members.items():
        written |= as_attached(name, result)
    return written


def engine_with(metrics):
    engine = Engine(lambda engine, batch: None)
    engine.on(Events.EPOCH_COMPLETED)(lambda: engine.state.metrics.update(metrics))
    return engine


def text_of(metrics):
    engine = engine_with(metrics)
    TextLog(file := io.StringIO()).attach(engine)
    engine.run([0])
    return file.getvalue().splitlines()


def charts_of(folder, metrics, **options):
    engine = engine_with(metrics)
    TensorBoard(folder, "t", **options).attach(engine)
    engine.run([0])
    return {tag.removeprefix("t/"): [value for _, value in each] for tag, each in scalars(folder).items()}


def blue_spans(image):
    """From top to bottom, the first and the last column of each mark."""
    is_blue = (np.asarray(image) == BLUE).all(axis=2)
    rows = np.flatnonzero(is_blue.any(axis=1))
    marks = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return np.array([np.flatnonzero(is_blue[mark].any(axis=0))[[0, -1]] for mark in marks if len(mark)])


def test_the_wrappers_results_are_printed_and_logged_once(ranks, tmp_path):
    def job():
        samples = [
            {"y_pred": int(index % 4 > 0 or index % 3 == 0), "y": 1, "site": "abb"[index % 3], "weight": 2.0}
            for index in range(120)
        ]
        evaluator, file = Engine(lambda engine, batch: batch), io.StringIO()
        BySlice(Bootstrap(Accuracy(), resamples=200), by="site").attach(evaluator, "acc")
        members = {
            "overall": Bootstrap(Weighted(Accuracy(), "weight"), resamples=200),
            "sites": BySlice(Accuracy(), by="site"),
        }
        MetricGroup(members).attach(evaluator, "all")
        TextLog(file).attach(evaluator)
        TensorBoard(tmp_path, "t").attach(evaluator)
        metrics = evaluate(evaluator, eval_loader(samples, batch_size=16))
        return file.getvalue().splitlines(), metrics

    lines, metrics = ranks.run(job)[0]
    assert lines == [
        "Evaluation:",
        "  all/overall  0.8333 [{overall/low:.4f}, {overall/high:.4f}]".format_map(metrics),
        "  acc by slice  samples  value",
        "    a                40  1.000 [1.000, 1.000]",
        "    b                80  0.7500 [{acc/b/low:.4f}, {acc/b/high:.4f}]".format_map(metrics),
        "  all/sites by slice  samples  value",
        "    a                      40  1.000",
        "    b                      80  0.7500",
    ]
    with_bounds = {
        f"t/{name}{end}" for name in ("acc/a", "acc/b", "all/overall") for end in ("", "/low", "/high")
    }
    assert set(scalars(tmp_path)) == with_bounds | {"t/all/sites/a", "t/all/sites/b"}
    assert set(images(tmp_path)) == {"t/acc by slice", "t/all/sites by slice"}


def shown(metrics):
    """By a TextLog and a ProgressBar."""
    evaluator, text, bar = Engine(lambda engine, batch: batch), io.StringIO(), io.StringIO()
    for name, metric in metrics.items():
        metric.attach(evaluator, name)
    TextLog(text).attach(evaluator)
    ProgressBar(persist=True, file=bar).attach(evaluator, "all")
    evaluate(evaluator, eval_loader([{"y_pred": 1, "y": 1, "site": "a"}] * 20, 20))
    return text.getvalue().splitlines(), bar.getvalue().split(", ", 1)[1].split(" [")[0]


def test_metrics_that_are_named_like_bounds_are_no_interval():
    accuracy = Accuracy()
    assert shown({"acc": accuracy + 0, "acc/low": accuracy + 1, "acc/high": accuracy + 2}) == (
        ["Evaluation: acc 1.000, acc/low 2.000, acc/high 3.000"],
        "acc=1, acc/low=2, acc/high=3",
    )


def test_a_list_of_intervals_is_shown_once():
    pair = Bootstrap(MetricsLambda(lambda accuracy: [accuracy, 2 * accuracy], Accuracy()), resamples=200)
    lines, bar = shown({"m": pair, "s": BySlice(pair, "site")})
    assert lines[1:] == [
        "  m/0  1.000 [1.000, 1.000]",
        "  m/1  2.000 [2.000, 2.000]",
        "  s by slice  samples  0                     1",
        "    a              20  1.000 [1.000, 1.000]  2.000 [2.000, 2.000]",
    ]
    assert bar == "m_0=1, m_1=2, s_a_0=1, s_a_1=2"


def test_the_text_has_each_result_once():
    metrics = {"loss": 0.25, **as_attached("f1", Interval(0.5, 0.4, 0.6)), **as_attached("acc", SITES)}
    assert text_of(metrics) == [
        "Evaluation: loss 0.2500",
        "  f1  0.5000 [0.4000, 0.6000]",
        "  acc by slice  samples  value",
        "    a                10  0.5000 [0.2500, 0.7500]",
        "    b                 2  nan",
        "    c               300  0.8750 [0.7500, 1.000]",
    ]


def test_the_text_of_a_group():
    lines = text_of(as_group(loss=0.25, f1=Interval(0.5, 0.4, 0.6), acc=SITES))
    assert lines[:2] == ["Evaluation: all/loss 0.2500", "  all/f1  0.5000 [0.4000, 0.6000]"]
    assert [line.split()[0] for line in lines[2:]] == ["all/acc", "a", "b", "c"]


def test_slices_within_slices_are_rows_and_their_entries_are_columns():
    inner = Slices({False: {"p": 0.5, "iou": torch.tensor([1.0, 0.25])}, True: math.nan}, {False: 3, True: 4})
    assert text_of(as_attached("m", Slices({7: inner}, {7: 7})))[1:] == [
        "  m by slice  samples  p       iou/0  iou/1",
        "    7/False         3  0.5000  1.000  0.2500",
        "    7/True          4  nan     nan    nan",
    ]


def test_of_many_slices_the_text_has_the_lowest_and_the_highest():
    results = {key: float(key * 7 % 1000) for key in range(1000)} | {1000: math.nan}
    _, _, *rows = text_of(as_attached("m", Slices(results, dict.fromkeys(results, 1))))
    assert rows.pop(10) == "    ... 981 more, 1 with no result"
    assert [float(row.split()[-1]) for row in rows] == [*range(10), *range(990, 1000)]


def test_large_results_are_cut_short():
    curve = namedtuple("Roc", "fpr tpr thresholds")(*torch.zeros(3, 9))
    metrics = {"matrix": torch.eye(1000), "long": torch.arange(10**6), "small": np.eye(2, dtype=int)}
    metrics |= {"roc": curve, "none": Slices(), **as_attached("iou", Interval(*torch.ones(3, 1)))}
    assert text_of(metrics)[1:] == [
        "  matrix  1000 x 1000 values",
        "  long    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ... 999,990 more]",
        "  small   [[1, 0], [0, 1]]",
        "  roc     (Roc)",
        "  iou/0   1.000 [1.000, 1.000]",
        "  none  no slices",
    ]
    lines = text_of({f"m{index}": index for index in range(100)})
    assert (len(lines), lines[-1]) == (22, "  ... 70 more")


def test_users_text_stays_on_its_line():
    keys = ["a\nb", "\x1b[2J", "\u2028\u202e", "", "x" * 500 + "end", "東京"]
    lines = text_of({"no\rte": "one\ntwo", "m": Slices(dict.fromkeys(keys, 1), dict.fromkeys(keys, 2))})
    assert lines[1] == r"  no\rte  one\ntwo"
    shown = [r"a\nb", r"\x1b[2J", r"\u2028\u202e", "''", f"{'x' * 18}...{'x' * 16}end", "東京"]
    assert [line.split()[0] for line in lines[3:]] == shown
    assert [len(line) for line in lines[3:]] == [len(lines[3])] * 5 + [len(lines[3]) - 2]


@pytest.mark.parametrize("metric_names", ["all", ["acc", "acc/a", "f1", "f1/low", "f1/high"]])
def test_tensorboard_has_each_number_once_and_a_picture(tmp_path, metric_names):
    metrics = as_attached("acc", SITES) | as_attached("f1", Interval(0.5, 0.25, 1.0))
    charts = charts_of(tmp_path, metrics, metric_names=metric_names)
    assert charts == {name: [pytest.approx(metrics[name], nan_ok=True)] for name in metrics.keys() - {"acc"}}
    (picture,) = images(tmp_path).values()
    ends = blue_spans(picture).flatten()
    assert (ends - ends[0]) / (ends[-1] - ends[0]) == pytest.approx([0, 2 / 3, 2 / 3, 1], abs=0.01)


def test_tensorboard_has_a_groups_numbers_once(tmp_path):
    charts = charts_of(tmp_path, as_group(f1=Interval(0.5, 0.25, 1.0), acc=Slices({"a": 0.75})))
    assert charts == {"all/f1": [0.5], "all/f1/low": [0.25], "all/f1/high": [1], "all/acc/a": [0.75]}
    assert list(images(tmp_path)) == ["t/all/acc by slice"]


def test_a_metric_with_the_name_of_a_slice_is_not_taken_for_it(tmp_path):
    assert charts_of(tmp_path, {"a": 1} | as_attached("n", Slices({"a": 1}))) == {"a": [1], "n/a": [1]}


def test_each_entry_of_the_slices_has_a_picture(tmp_path):
    result = {"p": 0.5, "iou": Interval(*torch.ones(3, 2)), "matrix": torch.eye(3)}
    charts = charts_of(
        tmp_path, as_attached("m", Slices({"a": result, "b": math.nan})), class_names=["x", "y"]
    )
    assert set(charts) == {
        "m/a/p",
        *(f"m/a/iou/{end}{name}" for end in ("", "low/", "high/") for name in "xy"),
    }
    assert set(images(tmp_path)) == {
        "t/m/a/matrix",
        *(f"t/m/{each} by slice" for each in ("p", "iou/x", "iou/y")),
    }


@pytest.mark.parametrize(
    ("results", "marks"),
    [
        ({key: float(key) for key in range(1000)}, 24),
        (dict.fromkeys(range(100), math.nan), 0),
        ({"x" * 5000: 0.0, "\n": 0.0}, 2),
        ({"a": math.inf, "b": Interval(1.0, -math.inf, math.nan), "c": -1e308, "d": 1e308}, 3),
        ({"a": 1e-320, "b": 2e-320}, 2),
    ],
)
def test_any_slices_make_a_picture_of_bounded_size(tmp_path, results, marks):
    charts_of(tmp_path, {"m": Slices(results)})
    picture = images(tmp_path)["t/m by slice"]
    assert max(picture.size) < 1600
    assert len(blue_spans(picture)) == marks


def test_the_pictures_of_many_slices_are_capped_for_each_result(tmp_path):
    many = Slices({outer: Slices(dict.fromkeys(range(100), torch.eye(2))) for outer in range(100)})
    with pytest.warns(UserWarning, match="leaves out t/many: its slices have more than 100") as caught:
        charts_of(tmp_path, {"many": many, "few": Slices({"a": torch.eye(2)}), "one": torch.eye(2)})
    assert len(caught) == 1
    assert set(images(tmp_path)) == {"t/few/a", "t/one", *(f"t/many/0/{key}" for key in range(100))}


def test_what_no_slice_can_show_warns_once(tmp_path):
    with pytest.warns(UserWarning, match="leaves out t/m: ") as caught:
        charts_of(tmp_path, as_attached("m", Slices(dict.fromkeys("abc", torch.ones(2, 3)))))
    assert len(caught) == 1


def test_a_trainers_interval_is_logged_at_its_epochs_end_alone(tmp_path):
    trainer = engine_with(as_attached("f1", Interval(0.5, 0.25, 1.0)))
    TensorBoard(tmp_path).attach(trainer)
    trainer.run(range(3), max_epochs=2)
    assert scalars(tmp_path)["train/f1/low"] == [(3, 0.25), (6, 0.25)]


def test_the_progress_bar_shows_values_without_bounds():
    many, odd = Slices(dict.fromkeys(range(11), 0.5)), Slices({"x\ny": 1.0})
    engine = engine_with(as_attached("f1", Interval(0.5, 0.4, 0.6)) | as_group(acc=SITES, many=many, odd=odd))
    ProgressBar(persist=True, file=(file := io.StringIO())).attach(engine, "all")
    engine.run([0])
    shown = r"f1=0.5, all_acc_a=0.5, all_acc_b=nan, all_acc_c=0.875, all_odd_x\ny=1"
    assert file.getvalue().startswith(f"Iteration: [1/1], {shown} [")


@pytest.mark.parametrize(
    ("score", "best"),
    [
        ("f1", "2.0000"),
        (lambda engine: engine.state.metrics["f1"], "2.0000"),
        (Checkpoint.get_default_score_fn("f1"), "2.0000"),
        (Checkpoint.get_default_score_fn("f1", -1), "-0.0000"),
    ],
    ids=["name", "function", "default", "negated"],
)
def test_an_interval_scores_by_its_value(ranks, tmp_path, score, best):
    def job():
        trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: None)

        @evaluator.on(Events.EPOCH_COMPLETED)
        def write():
            epoch = trainer.state.epoch
            evaluator.state.metrics["f1"] = Interval([0.0, 2.0, 1.0][epoch - 1], epoch - 9, 9 + world().rank)

        Validation(evaluator, [0]).attach(trainer)
        EarlyStopping(1, score).attach(evaluator)
        checkpoint = Checkpoint({"model": torch.nn.Identity()}, tmp_path, "", score, "f1")
        checkpoint.attach(evaluator)
        return trainer.run([0], max_epochs=9).epoch, checkpoint.last_checkpoint.name

    assert ranks.run(job) == [(3 if best == "2.0000" else 2, f"model_f1={best}.pt")] * ranks.size


def test_a_run_with_slices_among_its_metrics_resumes(tmp_path):
    def run(max_epochs):
        trainer = engine_with(as_group(f1=Interval(0.5, 0.4, 0.6)) | as_attached("acc", Slices({"a": 0.5})))
        Checkpoint({"trainer": trainer}, tmp_path, resume=True).attach(trainer)
        trainer.on(Events.EPOCH_STARTED)(lambda: seen.append(trainer.state.epoch))
        return trainer.run([0], max_epochs=max_epochs).metrics

    seen = []
    run(1)
    assert run(1)["acc/a"] == 0.5
    run(2)
    assert seen == [1, 2]
