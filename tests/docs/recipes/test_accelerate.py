"""docs/recipes/accelerate.md on two Gloo ranks, and in the same launch the wrong ways that it names."""

import json

import pytest

from helpers import free_port, run_python
from manual import blocks

PAGE = "docs/recipes/accelerate.md"
END = "accelerator.end_training()"

pytestmark = pytest.mark.slow

OTHER_WAYS = """
import json
import warnings
from pathlib import Path

from ignite.engine import Engine

from instep.distributed import local, train_loader
from instep.handlers import evaluate


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(valid)


def outcome(loader, gathers=False, group=None, has_gradients=False, has_engine=False):
    metric = Accuracy(group=group)
    bare = accelerator.unwrap_model(model)
    step = lambda _, batch: (bare(batch[0]), batch[1])
    with warnings.catch_warnings(record=True) as caught, torch.set_grad_enabled(has_gradients):
        warnings.simplefilter("always")
        if has_engine:
            metric.attach(evaluator := Engine(step), "accuracy")
            value = evaluate(evaluator, loader)["accuracy"]
        else:
            for batch in loader:
                output = step(None, batch)
                metric.update(accelerator.gather_for_metrics(output) if gathers else output)
            value = metric.compute()
    return value, metric.num_samples, [str(each.message) for each in caught if each.category is UserWarning]


prepared = lambda data=valid: accelerator.prepare(DataLoader(data, 16))
outcomes = {
    "right": (model(x[500:]).argmax(1) == y[500:]).sum().item() / 101,
    "padded": outcome(prepared()),
    "padded, with an engine": outcome(prepared(), has_engine=True),
    "padded stream": outcome(prepared(Stream())),
    "gathered": outcome(prepared(), gathers=True),
    "not split": outcome(DataLoader(valid, 16)),
    "gathered, local": outcome(prepared(), gathers=True, group=local()),
    "prepared eval_loader": outcome(accelerator.prepare(eval_loader(valid, 16))),
    "prepared stream": outcome(accelerator.prepare(eval_loader(Stream(), 16))),
    "prepared train_loader": outcome(accelerator.prepare(train_loader(train, 50))),
    "divides": outcome(prepared(TensorDataset(x[:96], y[:96]))),
    "training": outcome(prepared(), has_gradients=True),
}
shuffled = accelerator.prepare(DataLoader(train, 16, shuffle=True, drop_last=True))
outcomes["training, under no_grad"] = outcome(shuffled)
for step, _ in enumerate(accelerator.prepare(DataLoader(train, 16))):
    if step == 1:
        own = torch.utils.data.Subset(valid, range(accelerator.process_index, 101, 2))
        outcomes["in mid-epoch"] = outcome(eval_loader(own, 16, sharded=True))
next(iter(left_early := prepared()))
outcomes["padded, after a peek"] = outcome(left_early)
outcomes["after a break"] = outcome(eval_loader(valid, 16))
Path(f"rank{accelerator.process_index}.json").write_text(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    (code,), (command,) = blocks(PAGE), blocks(PAGE, "sh")
    (folder / "train.py").write_text(code.replace(END, OTHER_WAYS + END))
    variable, _, *arguments = command.split()
    torchrun = ["-m", "torch.distributed.run", "--master-port", free_port()]
    printed = run_python(*torchrun, *arguments, cwd=folder, env=dict([variable.split("=")]))
    first, second = (json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first | {"printed": printed}


def test_it_prints_the_accuracy_of_all_samples(job):
    assert [job["printed"]] == blocks(PAGE, "text") == [f"accuracy {job['right']:.4f} on 101 samples\n"]


@pytest.mark.parametrize(
    "way", ["gathered, local", "prepared eval_loader", "prepared stream", "after a break"]
)
def test_other_sound_ways_agree(job, way):
    assert job[way] == [job["right"], 101, []]


@pytest.mark.parametrize(
    ("way", "samples"),
    [
        ("prepared train_loader", 500),
        ("divides", 96),
        ("training", 128),
        ("training, under no_grad", 480),
        ("in mid-epoch", 101),
    ],
)
def test_other_sound_loops_get_no_warning(job, way, samples):
    assert job[way][1:] == [samples, []]


@pytest.mark.parametrize(
    ("way", "samples", "text"),
    [
        ("padded", 128, "accelerate's loader repeats 27 of the 101 samples"),
        ("padded, with an engine", 128, "accelerate's loader repeats 27 of the 101 samples"),
        ("padded, after a peek", 128, "accelerate's loader repeats 27 of the 101 samples"),
        ("padded stream", 102, "accelerate's loader repeats samples"),
        ("gathered", 202, "leave out gather_for_metrics"),
        ("not split", 202, "probably counts each sample 2 times"),
    ],
)
def test_a_wrong_count_gets_one_warning(job, way, samples, text):
    _, counted, (warning,) = job[way]
    assert counted == samples
    assert text in warning
