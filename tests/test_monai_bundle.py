"""MONAI itself runs the bundle in examples/."""

import csv
import io
import re
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import RankFailedError, eval_loader
from instep.handlers import RankZero, TensorBoard, TextLog, Validation, evaluate
from instep.metrics import Accuracy
from instep.metrics.segmentation import MeanDice

from event_files import event_files, images, scalars, steps

CONFIG = Path(__file__).parents[1] / "examples" / "monai_bundle" / "configs" / "train.yaml"


def run_bundle(folder, epochs):
    import monai.bundle

    workflow = monai.bundle.create_workflow(config_file=str(CONFIG), output_dir=str(folder), epochs=epochs)
    workflow.run()
    part = workflow.parser.get_parsed_content
    samples = list(part("dataset")[64:])
    with torch.no_grad():
        batches = torch.stack([sample["image"].as_tensor() for sample in samples]).split(4)
        y_pred = torch.cat([part("unet").eval()(batch).argmax(1) for batch in batches])
    y = torch.cat([sample["label"].as_tensor() for sample in samples])
    results = part("validate#evaluator").state.metrics
    plain = {name: torch.as_tensor(value, dtype=torch.float64).tolist() for name, value in results.items()}
    return plain, (y.tolist(), y_pred.tolist())


def rows_in(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def log_of_bundle(folder, epochs):
    with redirect_stdout(io.StringIO()) as log:
        run_bundle(folder, epochs)
    return log.getvalue()


def test_the_config_knows_nothing_of_ranks():
    config = re.sub(r"(?m)^ *#.*", "", CONFIG.read_text())
    assert "instep.handlers.TensorBoard" in config
    assert not re.search(r"_disabled_|rank(?!zero)|\bdist\.|torch\.distributed", config, re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:parsing config_file")
@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_the_bundle_trains_logs_once_and_resumes(ranks, tmp_path):
    monai = pytest.importorskip("monai")
    from sklearn.metrics import accuracy_score, confusion_matrix

    (results, masks), (of_rank_1, _) = ranks.run(run_bundle, tmp_path, 2)
    assert results == of_rank_1
    assert not [text for texts in ranks.warnings for text in texts if re.search("Dice|Predictions", text)]
    y, y_pred = (torch.tensor(each)[:, None] for each in masks)
    pixels = y.flatten().tolist(), y_pred.flatten().tolist()
    assert results["confusion"] == confusion_matrix(*pixels).tolist()
    assert results["accuracy"] == accuracy_score(*pixels)

    dice = monai.metrics.DiceMetric(include_background=False, num_classes=2)
    by_image = dice(y_pred, y).flatten().tolist()
    assert len(set(by_image)) == 11
    assert results["mean_dice"] == pytest.approx(dice.aggregate().item(), abs=1e-6)
    names = [f"discs_{number}.png" for number in range(64, 75)]
    rows = rows_in(tmp_path / "images.csv")
    assert [(int(row["index"]), row["image"]) for row in rows] == list(enumerate(names))
    assert [float(row["dice"]) for row in rows] == pytest.approx(by_image, abs=1e-6)
    rows = rows_in(tmp_path / "mean_dice_raw.csv")
    assert [row["filename"] for row in rows] == names
    assert [float(row["class0"]) for row in rows] == pytest.approx(by_image, abs=1e-6)

    assert len(event_files(tmp_path / "logs")) == 1
    assert f"accuracy,{results['accuracy']}" in (tmp_path / "metrics.csv").read_text().splitlines()
    assert list(images(tmp_path / "logs")) == ["validation/confusion"]
    [best] = (tmp_path / "best").glob("*.pt")
    before = scalars(tmp_path / "logs")
    best_score = max(score for _, score in before["validation/mean_dice"])
    assert float(best.stem.removeprefix("model_mean_dice=")) == pytest.approx(best_score, abs=1e-4)

    log, of_rank_1 = ranks.run(log_of_bundle, tmp_path, 3)
    assert re.search(r"(?m)^Resumed at epoch 2, .*\n(.*\n)*Epoch 3/3: loss .* lr 0.01, 8 steps", log)
    assert re.search(r"(?m)^Validation at epoch 3, iteration 24: mean_dice \d", log)
    assert "Finished" in log
    assert not re.search("[\r\x1b]", log)
    assert "Finished" not in of_rank_1
    by_step, by_epoch = list(range(1, 25)), [8, 16, 24]
    assert steps(tmp_path / "logs") == {
        **{f"train/{name}": by_step for name in ("loss", "lr")},
        **{f"validation/{name}": by_epoch for name in ("mean_dice", "accuracy", "loss")},
    }
    losses = scalars(tmp_path / "logs")["validation/loss"]
    assert losses[:2] == before["validation/loss"]
    assert losses[2][1] < losses[0][1]


@pytest.mark.slow
def test_beside_monais_own_validation_handler(tmp_path, capsys):
    monai = pytest.importorskip("monai")
    network = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(network.weight)
    batches = [{"image": torch.eye(2)[[0, 1, 1, 0]], "label": torch.tensor([0, 1, 1, 1])}] * 3
    accuracy = Accuracy(monai.handlers.from_engine(["pred", "label"]))
    evaluator = monai.engines.SupervisedEvaluator(
        "cpu", batches, network, key_val_metric={"accuracy": accuracy}, val_handlers=[TensorBoard(tmp_path)]
    )
    optimizer, loss = torch.optim.SGD(network.parameters(), lr=0.0), torch.nn.CrossEntropyLoss()
    handlers = [monai.handlers.ValidationHandler(1, evaluator), TextLog()]
    monai.engines.SupervisedTrainer(
        "cpu", 2, batches, network, optimizer, loss, train_handlers=handlers
    ).run()
    assert scalars(tmp_path) == {"validation/accuracy": [(3, 0.75), (6, 0.75)]}
    assert "Validation at epoch 2, iteration 6: accuracy 0.7500\n" in capsys.readouterr().out


@pytest.mark.slow
def test_under_validation_an_evaluator_counts_its_trainers_epochs():
    monai = pytest.importorskip("monai")
    network = torch.nn.Linear(2, 2, bias=False)
    batches = [{"image": torch.eye(2), "label": torch.tensor([0, 1])}] * 2
    accuracy = Accuracy(monai.handlers.from_engine(["pred", "label"]))
    evaluator = monai.engines.SupervisedEvaluator("cpu", batches, network, key_val_metric={"acc": accuracy})
    trainer = Engine(lambda engine, sign: network.load_state_dict({"weight": sign * torch.eye(2)}))
    Validation(evaluator, batches).attach(trainer)
    trainer.run([-1, 1, -1], max_epochs=3, epoch_length=1)
    state = evaluator.state
    assert (state.best_metric, state.best_metric_epoch, state.epoch, state.iteration) == (1, 2, 3, 2)


def save_details(folder, how, images=7, is_monais=False):
    """Image n has a Dice of 2 / (n + 2)."""
    import monai.handlers

    pixels = torch.arange(8).view(1, 1, 8)
    cases = [{"y_pred": pixels <= n, "y": pixels == 0, "filename_or_obj": f"{n}.nii"} for n in range(images)]
    evaluator = Engine(lambda engine, batch: batch)
    (monai.handlers.MeanDice if is_monais else MeanDice)().attach(evaluator, "dice")
    build = partial(
        monai.handlers.MetricsSaver, save_dir=str(folder), metric_details="*", summary_ops="notnans"
    )
    if how == "on every rank":
        build().attach(evaluator)
    else:
        RankZero(build if how == "partial" else lambda: build()).attach(evaluator)
    for _ in range(2):
        evaluate(evaluator, eval_loader(cases, batch_size=2))


def saved_details(folder):
    rows = rows_in(folder / "dice_raw.csv")
    numbers = [int(row["filename"].removesuffix(".nii")) for row in rows]
    assert [float(row["class0"]) for row in rows] == pytest.approx([2 / (n + 2) for n in numbers])
    assert float(rows_in(folder / "dice_summary.csv")[0]["notnans"]) == len(rows)
    return numbers


@pytest.mark.slow
@pytest.mark.ranks(backends=["gloo", "threads"], min_size=2, max_size=2)
@pytest.mark.parametrize("images", [7, 1], ids=["unequal shares", "an empty rank"])
def test_metrics_saver_in_rank_zero_writes_the_images_of_all_ranks_in_order(ranks, tmp_path, images):
    pytest.importorskip("monai")
    ranks.run(save_details, tmp_path, "partial", images)
    assert saved_details(tmp_path) == list(range(images))


@pytest.mark.slow
@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_metrics_saver_on_every_rank_pairs_each_name_with_its_score(ranks, tmp_path):
    pytest.importorskip("monai")
    ranks.run(save_details, tmp_path, "on every rank")
    assert saved_details(tmp_path) == [0, 1, 4, 5, 2, 3, 6]


@pytest.mark.slow
@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_metrics_saver_in_rank_zero_serves_monais_own_metric(ranks, tmp_path):
    pytest.importorskip("monai")
    ranks.run(save_details, tmp_path, "partial", 7, True)
    assert saved_details(tmp_path) == list(range(7))


@pytest.mark.slow
def test_metrics_saver_warns_of_a_metric_without_details(tmp_path):
    monai = pytest.importorskip("monai")
    evaluator = Engine(lambda engine, batch: ([1], [1]))
    Accuracy().attach(evaluator, "accuracy")
    RankZero(partial(monai.handlers.MetricsSaver, save_dir=tmp_path, metric_details="accuracy")).attach(
        evaluator
    )
    with pytest.warns(UserWarning, match=r"no rows for \['accuracy'\].*per_sample"):
        evaluator.run([[{"filename_or_obj": "1.nii"}]])
    assert (tmp_path / "metrics.csv").read_text() == "accuracy,1.0\n"


@pytest.mark.slow
@pytest.mark.ranks(backends=["threads"], min_size=2, max_size=2)
def test_metrics_saver_behind_a_lambda_names_the_cure_on_several_ranks(ranks, tmp_path):
    pytest.importorskip("monai")
    save_details(tmp_path / "alone", "lambda")
    assert saved_details(tmp_path / "alone") == list(range(7))
    with pytest.raises(RankFailedError, match=r"4 names for the 7 images of 'dice'.*functools.partial"):
        ranks.run(save_details, tmp_path, "lambda")
    assert not (tmp_path / "dice_raw.csv").exists()
