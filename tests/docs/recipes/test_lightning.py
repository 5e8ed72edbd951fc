"""docs/recipes/lightning.md on two Gloo ranks, and in the same launch the wrong ways that it names."""

import json
import runpy

import numpy as np
import pytest

from helpers import run_python
from manual import blocks

PAGE = "docs/recipes/lightning.md"

pytestmark = pytest.mark.slow

OTHER_WAYS = """
import copy
import json
import pickle
import warnings
from pathlib import Path

from instep.distributed import train_loader

trained = trainer.lightning_module
trained._trainer = None


class Quiet(Classifier):
    def print(self, *_):
        pass


class NeverResets(Quiet):
    def on_validation_epoch_start(self):
        pass


class BuildsItsLoader(Quiet):
    def val_dataloader(self):
        return eval_loader(valid, 16)


class LogsTheObject(Quiet):
    def on_validation_epoch_end(self):
        self.log("accuracy", self.accuracy)


class HasBuffers(Quiet):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.BatchNorm1d(4), self.net)


def outcome(module, loader=None, fits_on=None, **options):
    if fits_on is None:
        module.load_state_dict(trained.state_dict())
    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    other = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if fits_on is None:
                other.validate(module, loader, verbose=False)
            else:
                other.fit(module, fits_on, loader)
        except (ValueError, TypeError) as error:
            return str(error).partition(",")[0]
    ours = [str(each.message) for each in caught if str(each.message).startswith("Accuracy")]
    return other.callback_metrics["accuracy"].item(), module.accuracy.num_samples, ours


class Recording(Quiet):
    def training_step(self, batch):
        seen.append(batch.tolist())
        return self.net(x[batch]).sum()


def fit(epochs, resumes_from=None):
    other = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=epochs, enable_progress_bar=False)
    other.fit(Recording(), train_loader(range(12), 4), ckpt_path=resumes_from)
    other.save_checkpoint(f"epoch{epochs}.ckpt")
    return f"epoch{epochs}.ckpt"


seen, undisturbed = [], train_loader(range(12), 4)
fit(4, fit(2, fit(1)))
exact, plain = eval_loader(valid, 16), DataLoader(valid, 16)
outcomes = {
    "right": (trained.net(x[500:]).argmax(1) == y[500:]).sum().item() / 101,
    "resumes": seen == [batch.tolist() for _ in range(4) for batch in undisturbed],
    "saved": list(trained.state_dict()),
    "copied": outcome(copy.deepcopy(Quiet()), exact),
    "pickled": outcome(pickle.loads(pickle.dumps(Quiet())), exact),
    "built in a hook": outcome(BuildsItsLoader()),
    "stream": outcome(Quiet(), eval_loader(dict(enumerate(valid)).values(), 16)),
    "buffers": outcome(HasBuffers(), exact, fits_on=train_loader(train, 32)),
    "divides": outcome(Quiet(), DataLoader(TensorDataset(x[:96], y[:96]), 16)),
    "limited": outcome(Quiet(), plain, limit_val_batches=2),
    "padded": outcome(Quiet(), plain),
    "not split": outcome(Quiet(), plain, use_distributed_sampler=False),
    "never reset": outcome(NeverResets(), exact, fits_on=DataLoader(train, 16)),
    "logs the object": outcome(LogsTheObject(), exact),
}
Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(outcomes))
trainer.strategy.barrier()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    (code,), (command,) = blocks(PAGE), blocks(PAGE, "sh")
    (folder / "train.py").write_text(code + OTHER_WAYS)
    printed = run_python(*command.split()[1:], cwd=folder).splitlines(keepends=True)
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first | {"printed": "".join(line for line in printed if line.startswith("accuracy"))}


def test_it_prints_the_accuracy_of_all_samples(job):
    assert [job["printed"]] == blocks(PAGE, "text")
    assert job["printed"].endswith(f"accuracy {job['right']:.4f} on 101 samples\n")
    assert job["saved"] == ["net.weight", "net.bias"]


@pytest.mark.parametrize("way", ["copied", "pickled", "built in a hook", "stream"])
def test_other_sound_ways_log_it_as_float32(job, way):
    assert job[way] == [float(np.float32(job["right"])), 101, []]


@pytest.mark.parametrize(("way", "samples"), [("buffers", 101), ("divides", 96), ("limited", 64)])
def test_other_sound_runs_get_no_warning(job, way, samples):
    assert job[way][1:] == [samples, []]


@pytest.mark.parametrize(
    ("way", "samples", "text"),
    [
        ("padded", 102, "repeats 1 of the 101 samples"),
        ("not split", 202, "probably counts each sample 2 times"),
        ("never reset", 165, "still holds the samples of Lightning's sanity check"),
    ],
)
def test_a_wrong_count_gets_one_warning(job, way, samples, text):
    _, counted, (warning,) = job[way]
    assert counted == samples
    assert text in warning


def test_train_loader_goes_on_with_the_next_epoch_after_a_resume(job):
    assert job["resumes"]


def test_lightning_refuses_to_log_the_metric_itself(job):
    assert job["logs the object"].startswith("`self.log(accuracy")


def test_one_device_is_warned_of_the_sanity_check_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = blocks(PAGE)
    code = code.replace("devices=2", "devices=1").replace("self.accuracy.reset()", "pass")
    (tmp_path / "train.py").write_text(code)
    with pytest.warns(UserWarning, match="still holds the samples of Lightning's sanity check"):
        runpy.run_path("train.py")
