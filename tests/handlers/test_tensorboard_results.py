"""How each kind of result appears in TensorBoard."""

import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from instep import metrics
from instep.handlers import TensorBoard
from instep.handlers.tensorboard import pictures

from event_files import accumulated, images, scalars

BLUE, WHITE = (8, 81, 156), (255, 255, 255)
Roc = namedtuple("Roc", "fpr tpr thresholds")


def log(folder, results, **options):
    engine = Engine(lambda engine, batch: None)
    engine.on(Events.EPOCH_COMPLETED)(lambda: engine.state.metrics.update(results))
    TensorBoard(folder, "t", **options).attach(engine)
    engine.run([0])
    engine.run([0])


def evaluate(folder, batch, attached, **options):
    engine = Engine(lambda engine, batch: batch)
    for name, metric in attached.items():
        metric.attach(engine, name)
    TensorBoard(folder, "t", **options).attach(engine)
    engine.run([batch])


def first_values(folder):
    return {tag.removeprefix("t/"): points[0][1] for tag, points in scalars(folder).items()}


def colour_at(picture, x, y):
    return picture.image.getpixel(tuple(map(round, picture.at(x, y))))


def test_a_confusion_matrix_is_a_labelled_picture_and_a_vector_goes_by_class(tmp_path):
    names, matrix = ["a cat", "a_cat", "dog"], metrics.ConfusionMatrix(3)
    batch = torch.eye(3)[[0, 0, 1, 2, 2]], torch.tensor([0, 1, 1, 2, 2])
    evaluate(tmp_path, batch, {"matrix": matrix, "iou": metrics.IoU(matrix)}, class_names=names)
    assert first_values(tmp_path) == {"iou/a cat": 0.5, "iou/a_cat": 0.5, "iou/dog": 1}
    table = np.array([[1, 0, 0], [1, 1, 0], [0, 0, 2]])
    logged = images(tmp_path)["t/matrix"].tobytes()
    assert logged == pictures.confusion_matrix(table, names).image.tobytes()
    assert logged != pictures.confusion_matrix(table, names[::-1]).image.tobytes()


def test_rows_are_true_classes_and_are_shaded_by_their_shares():
    picture = pictures.confusion_matrix(np.array([[0, 1], [0, 1000]]), ["a", "b"])
    assert [colour_at(picture, x, y) for y in (0.9, 0.1) for x in (0.1, 0.9)] == [WHITE, BLUE, WHITE, BLUE]


def test_no_cell_is_lost_among_more_classes_than_pixels():
    table = np.zeros((1500, 1500))
    table[701, 1202] = 1
    picture = pictures.confusion_matrix(table, [str(index) for index in range(1500)])
    rows, columns = np.nonzero((np.asarray(picture.image) == BLUE).all(axis=2))
    assert (columns.mean(), rows.mean()) == pytest.approx(picture.at(1202 / 1500, 1 - 701 / 1500), abs=2)


def test_curves_pass_through_their_points(tmp_path):
    batch = torch.tensor([0.9, 0.8, 0.7, 0.2]), torch.tensor([1, 0, 1, 0])
    evaluate(tmp_path, batch, {"roc": metrics.RocCurve(), "pr": metrics.PrecisionRecallCurve()})
    plot, logged = pictures.roc_curve(np.zeros(0), np.zeros(0)), images(tmp_path)

    def is_on(tag, x, y):
        return logged[tag].getpixel(tuple(map(round, plot.at(x, y)))) == BLUE

    assert [is_on("t/roc", *point) for point in [(0.25, 0.5), (0.5, 0.75), (0.5, 0.25)]] == [
        True,
        True,
        False,
    ]
    assert [is_on("t/pr", *point) for point in [(0.25, 1), (0.75, 2 / 3), (0.75, 0.58)]] == [
        True,
        True,
        False,
    ]
    assert scalars(tmp_path) == {}


def test_a_dict_is_logged_once(tmp_path):
    batch = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 6.0])
    errors = metrics.MetricGroup({"mae": metrics.MeanAbsoluteError(), "mse": metrics.MeanSquaredError()})
    errors._metrics_result_mode = "both"
    evaluate(tmp_path, batch, {"errors": errors})
    assert first_values(tmp_path) == {"errors/mae": 2, "errors/mse": 8}


def test_other_shapes(tmp_path):
    results = {
        "list": [1, torch.tensor(2.0)],
        "numpy": np.float32(3),
        "fields": namedtuple("Pair", "low high")(4, 5),
        "half": torch.tensor([6], dtype=torch.bfloat16),
        "long": torch.tensor([math.nan, *range(500)]),
        "by_label": torch.ones(2, 2, 2, dtype=torch.int64),
        "spoilt": torch.full((2, 2), math.nan),
        "no_curve": Roc(*torch.full((3, 4), math.nan)),
        "nothing": None,
    }
    log(tmp_path, results)
    expected = {"list/0": 1, "list/1": 2, "numpy": 3, "fields/low": 4, "fields/high": 5, "half/0": 6}
    assert first_values(tmp_path) == expected
    assert set(images(tmp_path)) == {"t/by_label/0", "t/by_label/1", "t/spoilt", "t/no_curve"}
    assert accumulated(tmp_path).Histograms("t/long")[0].histogram_value.num == 500


def test_text_stays_text(tmp_path):
    from tensorboard.plugin_util import markdown_to_safe_html

    log(tmp_path, {"note": "__init__\n```\n# <b>"})
    [text] = accumulated(tmp_path).Tensors("t/note/text_summary")[0].tensor_proto.string_val
    assert markdown_to_safe_html(text) == "<pre><code>__init__\n```\n# &lt;b&gt;\n</code></pre>"


@pytest.mark.parametrize("result", [torch.ones(2, 3), object(), torch.tensor(1j), np.array(["a"])])
def test_what_cannot_be_shown_is_left_out_with_one_warning(tmp_path, result):
    with pytest.warns(UserWarning, match="leaves out t/odd") as caught:
        log(tmp_path, {"odd": result, "fine": 1})
    assert (len(caught), first_values(tmp_path)) == (1, {"fine": 1})
