"""docs/recipes/streams.md, on two Gloo ranks: stopped, and started again."""

import pytest

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/streams.md"

# What the notes under the script promise. It runs after the second start, to save a launch.
NOTES = """
import warnings
from itertools import islice

from torchdata.stateful_dataloader import StatefulDataLoader


def resumed(build):
    ids = lambda batches: [(batch["x"] * 101).round().int().flatten().tolist() for batch in batches]
    whole, stopped, fresh = ids(build()), build(), build()
    before = ids(islice(stopped, 3))
    fresh.load_state_dict(stopped.state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert before + ids(fresh) == whole
    return whole, [str(each.message) for each in caught if "train_loader" in str(each.message)]


def read(name):
    return load_dataset("json", data_files=name, split="train", streaming=True).with_format("torch")


if state.iteration == 12:
    whole, told = resumed(lambda: train_loader(read("train.jsonl").shuffle(0, buffer_size=20), 16))
    assert len(whole) == 6 and len(told) == 1 and "reads its first 3 batches again" in told[0], told

    own, lines = f"part{world().rank}.jsonl", Path("train.jsonl").read_text().splitlines()
    Path(own).write_text("\\n".join(lines[40:] if world().rank else lines[:40]))
    worker = {"num_workers": 1, "multiprocessing_context": "fork"}
    whole, told = resumed(lambda: train_loader(StatefulDataLoader(read(own), 8, **worker), sharded=True))
    assert sum(whole, []) == list(range(40 * world().rank, 40 * world().rank + 40)) and not told, told
"""


def weight_after(steps):
    """Of a run in one process that is never stopped. The last 5 of the 101 rows make no whole batch."""
    weight = 0.0
    for step in range(steps):
        xs = [(16 * (step % 6) + row) / 101 for row in range(16)]
        weight -= 0.2 * sum(2 * (weight - 3) * x * x for x in xs) / 16
    return weight


@pytest.mark.slow
def test_it_resumes_to_the_weight_of_an_undisturbed_run(tmp_path):
    script = script_of(PAGE, tmp_path / "train.py")
    script.write_text(script.read_text() + NOTES)
    (commands,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    env = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    printed = "".join(
        run_python("-m", "instep.cli", *command.split()[1:], cwd=tmp_path, env=env)
        for command in commands.splitlines()
    )
    assert printed == shown == "".join(f"step {n}: weight {weight_after(n):.3f}\n" for n in (5, 12))
