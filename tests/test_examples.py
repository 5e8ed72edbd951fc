import re
import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.metrics import accuracy_score

from instep.distributed import eval_loader
from instep.handlers import evaluate

from forking import forking
from helpers import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"
FORKING = forking("sklearn.datasets")
pytestmark = pytest.mark.slow


@pytest.mark.ranks(min_size=2, max_size=2)
def test_the_job_learns_on_every_backend(ranks, tmp_path, monkeypatch):
    def job():
        from train import build

        parts = build("digits", tmp_path)
        parts.trainer.run(parts.loader, max_epochs=3)
        return parts.evaluator.state.metrics

    monkeypatch.syspath_prepend(EXAMPLES)
    first, second = ranks.run(job)
    assert first == second
    assert first["accuracy"] > 0.8
    assert len(list(tmp_path.glob("best_*.pt"))) == 2
    assert len(list(tmp_path.glob("events.out.*"))) == 1


def test_the_same_predictions_score_the_same_bits_on_every_backend(ranks):
    def job(scores, labels):
        from ignite.engine import Engine

        from instep.metrics import Accuracy, FractionalBias, MeanSquaredError

        def pair(batch):
            return batch[0][:, 0], batch[0][:, 1]

        evaluator = Engine(lambda engine, batch: batch)
        for name, metric in {
            "accuracy": Accuracy(),
            "bias": FractionalBias(pair),
            "mse": MeanSquaredError(pair),
        }.items():
            metric.attach(evaluator, name)
        return evaluate(evaluator, eval_loader(torch.utils.data.TensorDataset(scores, labels), 50))

    generator = torch.Generator().manual_seed(0)
    scores, labels = torch.rand(449, 10, generator=generator), torch.randint(10, (449,), generator=generator)
    y_pred, y = scores.double().numpy().T[:2]
    right = {
        "accuracy": accuracy_score(labels, scores.argmax(1)),
        "bias": float(sum(map(Fraction, 2 * (y - y_pred) / (y + y_pred))) / 449),
        "mse": float(sum(map(Fraction, (y - y_pred) ** 2)) / 449),
    }
    assert ranks.run(job, scores, labels) == [right] * ranks.size


def test_the_demo_ends_the_same_after_an_interruption(tmp_path):
    def log_and_table(folder, *options):
        output = run_python(*options, EXAMPLES / "demo.py", "--folder", folder)
        assert "Every rank got the same bits" in output
        log, table = output.replace(str(folder), "").split("Scoring")
        assert log.count("Stopped by EarlyStopping") + log.count("Finished") == 2
        return log, table

    def results_in(log):
        return re.findall(r"(?m)^(?:Validation|New best) at .*", log)

    stopped = tmp_path / "stopped"
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "demo.py", "--folder", stopped], stderr=subprocess.PIPE, text=True
    ) as demo:
        while demo.poll() is None and not list(stopped.glob("digits/latest_*.pt")):
            time.sleep(0.02)
        demo.send_signal(signal.SIGINT)
        assert "Run it again to go on" in demo.communicate(timeout=120)[1]

    log, resumed = log_and_table(stopped, *FORKING)
    whole_log, undisturbed = log_and_table(tmp_path / "undisturbed")
    assert resumed == undisturbed
    assert (log.count("Resumed at"), whole_log.count("Resumed at")) == (1, 0)
    assert results_in(log) == results_in(whole_log)[-len(results_in(log)) :]
    log, again = log_and_table(stopped, *FORKING)
    assert (again, results_in(log)) == (resumed, []), "a finished demo, run again"
    rows = [
        list(map(float, row.split()))
        for row in re.findall(r"^\D+?((?: +-?\d\.\S+){4})$", resumed, re.MULTILINE)
    ]
    assert len(rows) == 4
    for *by_size, reference in rows:
        assert by_size == [reference] * 3


def test_the_comparison_of_two_models_is_the_same_on_any_number_of_ranks(tmp_path):
    def printed_on(size):
        instep = ("-m", "instep.cli") if size == 1 else (*FORKING, "instep")
        command = *instep, "run", "--backend", "gloo", "-n", size, EXAMPLES / "compare_models.py"
        return run_python(*command, tmp_path / f"{size}.csv"), (tmp_path / f"{size}.csv").read_bytes()

    (text, file), *others = map(printed_on, (1, 2, 3))
    assert others == [(text, file)] * 2

    x, y = load_diabetes(return_X_y=True, scaled=False)
    errors = abs(LinearRegression().fit(x[::2], y[::2]).predict(x[1::2]) - y[1::2])
    assert re.search(rf"sex 1 +119 +{errors[x[1::2, 1] == 1].mean():.2f} \[", text)
    assert re.search(r"tree's error - line's +\S+ \[", text)
    assert list(map(int, re.findall(r"patient +(\d+)", text))) == (-errors).argsort()[:10].tolist()
