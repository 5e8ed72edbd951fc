"""MONAI itself runs the bundle in examples/."""

import io
import re
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine

from instep.handlers import TensorBoard, TextLog, Validation
from instep.metrics import Accuracy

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
    return {name: torch.as_tensor(value, dtype=torch.float64).tolist() for name, value in results.items()}, (
        y.flatten().tolist(),
        y_pred.flatten().tolist(),
    )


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
    pytest.importorskip("monai")
    from sklearn.metrics import accuracy_score, confusion_matrix, jaccard_score

    (results, pixels), (of_rank_1, _) = ranks.run(run_bundle, tmp_path, 2)
    assert results == of_rank_1
    assert results["confusion"] == confusion_matrix(*pixels).tolist()
    assert results["accuracy"] == accuracy_score(*pixels)
    assert results["mean_iou"] == pytest.approx(jaccard_score(*pixels, average="macro"), abs=1e-12)
    assert len(event_files(tmp_path / "logs")) == 1
    assert f"accuracy,{results['accuracy']}" in (tmp_path / "metrics.csv").read_text().splitlines()
    assert list(images(tmp_path / "logs")) == ["validation/confusion"]
    [best] = (tmp_path / "best").glob("*.pt")
    before = scalars(tmp_path / "logs")
    best_score = max(score for _, score in before["validation/mean_iou"])
    assert float(best.stem.removeprefix("model_mean_iou=")) == pytest.approx(best_score, abs=1e-4)

    log, of_rank_1 = ranks.run(log_of_bundle, tmp_path, 3)
    assert re.search(r"(?m)^Resumed at epoch 2, .*\n(.*\n)*Epoch 3/3: loss .* lr 0.01, 8 steps", log)
    assert re.search(r"(?m)^Validation at epoch 3, iteration 24: mean_iou \d", log)
    assert "Finished" in log
    assert "Finished" not in of_rank_1
    by_step, by_epoch = list(range(1, 25)), [8, 16, 24]
    assert steps(tmp_path / "logs") == {
        **{f"train/{name}": by_step for name in ("loss", "lr")},
        **{f"validation/{name}": by_epoch for name in ("mean_iou", "accuracy", "loss")},
        **{f"validation/dice/{name}": by_epoch for name in ("background", "disc")},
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
