"""What is in a file, and that ignite's files, names and calls are ours."""

import errno
import io
import random
from collections import OrderedDict

import ignite.handlers
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn

import instep.handlers
from instep.distributed import parallelize
from instep.handlers import Checkpoint, DiskSaver, ModelCheckpoint
from instep.handlers.checkpoint.stores.base import DamagedFileError
from instep.handlers.checkpoint.stores.zip_format import write

from checkpoints import counting_job, names_in, steps_in

STEP = Events.ITERATION_COMPLETED
SCORES = [0.5, -0.25, 0.75, 0.75, 0.123456]


def score(engine):
    return SCORES[engine.state.iteration - 1]


def compiled(module):
    return torch.compile(module, backend="eager")


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state


def test_a_file_is_plain_and_has_no_prefixes(ranks, tmp_path):
    def job():
        model = nn.Sequential(OrderedDict(module=nn.Linear(1, 1)))
        model, optimizer = parallelize(model, torch.optim.SGD(model.parameters()))
        checkpoint = Checkpoint({"model": model, "optimizer": optimizer}, tmp_path)
        checkpoint(Engine(lambda engine, batch: None))
        saved = [value.tolist() for value in model.parameters()]
        nn.init.zeros_(next(model.parameters()))
        Checkpoint.load_objects({"model": model}, checkpoint.last_checkpoint)
        return saved, [value.tolist() for value in model.parameters()]

    results = ranks.run(job)
    state = torch.load(tmp_path / "checkpoint_0.pt", weights_only=True, mmap=True)
    assert (list(state), list(state["model"])) == (["model", "optimizer"], ["module.weight", "module.bias"])
    assert {value.device.type for value in state["model"].values()} == {"cpu"}
    weights = [value.tolist() for value in state["model"].values()]
    assert results == [(weights, weights)] * ranks.size


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_a_sharded_optimizer_is_saved_whole(ranks, tmp_path):
    def job():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = nn.Linear(1, 1)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        model(torch.ones(1)).backward()
        optimizer.step()
        Checkpoint({"optimizer": optimizer}, tmp_path, save_on_rank=1)(Engine(lambda engine, batch: None))

    ranks.run(job)
    assert sorted(torch.load(tmp_path / "optimizer_0.pt")["state"]) == [0, 1]


@pytest.mark.parametrize("library", [instep.handlers, ignite.handlers])
def test_compiled_models_load_into_plain_ones_and_back(tmp_path, library):
    def build(wrap):
        return wrap(nn.DataParallel(nn.Sequential(wrap(nn.Linear(1, 1)), nn.BatchNorm1d(1))))

    source, plain, target = build(compiled), build(lambda module: module).module, build(compiled)
    library.Checkpoint({"model": source}, tmp_path)(Engine(lambda engine, batch: None))
    for model in (plain, target):
        Checkpoint.load_objects({"model": model}, tmp_path / "model_0.pt")
        assert next(model.parameters()) == next(source.parameters())
    if library is instep.handlers:
        state = torch.load(tmp_path / "model_0.pt")
        assert (list(state), state._metadata) == (list(plain.state_dict()), plain.state_dict()._metadata)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"filename_prefix": "run", "n_saved": 2},
        {"n_saved": None, "include_self": True},
        {"score_function": score, "n_saved": 2},
        {"score_function": lambda engine: engine.state.iteration % 3},
        {
            "score_function": score,
            "score_name": "acc",
            "global_step_transform": lambda e, _: e.state.iteration,
        },
        {
            "score_function": score,
            "greater_or_equal": True,
            "global_step_transform": lambda e, _: e.state.iteration,
        },
        {"filename_pattern": "{name}-{global_step:04d}.{ext}", "n_saved": 3},
    ],
)
@pytest.mark.parametrize("with_trainer", [False, True])
def test_names_and_layout_are_ignites(tmp_path, options, with_trainer):
    def files(library):
        trainer, model = counting_job()
        folder = tmp_path / library.__name__
        to_save = {"model": model, "trainer": trainer} if with_trainer else {"model": model}
        checkpoint = library.Checkpoint(to_save, folder, **options)
        trainer.add_event_handler(STEP, checkpoint)
        trainer.run(range(5))
        contents = {name: torch.load(folder / name, weights_only=True) for name in names_in(folder)}
        for content in contents.values():
            content.get("checkpointer", {}).pop("version", None)
        return contents, checkpoint.last_checkpoint.name, checkpoint.state_dict()["_saved"]

    assert files(instep.handlers) == files(ignite.handlers)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}])
def test_it_resumes_from_ignites_files_and_leaves_them(tmp_path, options):
    trainer, model = counting_job()
    saver = ignite.handlers.DiskSaver(tmp_path, **options)
    theirs = ignite.handlers.Checkpoint({"trainer": trainer, "model": model}, saver, n_saved=2)
    trainer.add_event_handler(STEP(every=4), theirs)
    trainer.run(range(5), max_epochs=3)

    trainer, model = counting_job()
    Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
    trainer.run(range(5), max_epochs=3)
    assert (trainer.seen, model.steps) == ([2, 3, 4], 15)
    assert names_in(tmp_path) == ["checkpoint_12.pt", "checkpoint_15.pt", "checkpoint_8.pt"]


def test_ignites_saver_and_state_mix_with_ours(tmp_path):
    trainer, model = counting_job()
    ours = Checkpoint({"trainer": trainer, "model": model}, ignite.handlers.DiskSaver(tmp_path), resume=True)
    trainer.run(range(2))
    theirs = ignite.handlers.Checkpoint({"model": model}, print)
    theirs.load_state_dict(ours.state_dict())
    ours.reset()
    ours.load_state_dict(theirs.state_dict())
    assert ours.last_checkpoint == tmp_path / theirs.last_checkpoint == tmp_path / "checkpoint_2.pt"


def test_any_changed_byte_is_found_or_harmless(tmp_path):
    trainer, model = counting_job()
    Checkpoint({"model": model}, tmp_path).attach(trainer)
    trainer.run(range(3))
    path = tmp_path / "model_3.pt"
    sound, found = path.read_bytes(), 0
    for position in random.Random(0).sample(range(len(sound)), 400):
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 0x11]) + sound[position + 1 :])
        model.steps.zero_()
        try:
            Checkpoint.load_objects({"model": model}, path)
            assert model.steps == 3
        except DamagedFileError:
            found += 1
    assert found > 200


def test_a_member_that_is_marked_as_a_folder_is_damage(tmp_path):
    trainer, model = counting_job()
    Checkpoint({"model": model}, tmp_path)(trainer)
    data = bytearray((path := tmp_path / "model_0.pt").read_bytes())
    data[data.rindex(b"archive/data/0") - 8] ^= 0x10
    path.write_bytes(data)
    with pytest.raises(DamagedFileError, match="marked as a folder"):
        Checkpoint.load_objects({"model": model}, path)


@pytest.mark.parametrize("lost", [1, 30, 300, 800, 2000])
def test_a_file_that_lost_only_its_end_is_damage(tmp_path, lost):
    """It may then end with the record of the run, which is a whole zip file itself."""

    def run():
        trainer, model = counting_job()
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, n_saved=2, resume=True).attach(trainer)
        trainer.run(range(2), max_epochs=2)

    run()
    (path := tmp_path / "checkpoint_4.pt").write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(DamagedFileError):
        Checkpoint.load_objects({"model": counting_job()[1]}, path)
    with pytest.warns(UserWarning, match=r"checkpoint_4\.pt is damaged"):
        run()


def test_state_that_would_not_load_is_named_when_it_is_saved(tmp_path):
    checkpoint = Checkpoint({"extra": Holder({"fine": 1, "rates": [0.1, np.float64(0.2)]})}, tmp_path)
    with pytest.warns(UserWarning, match=r"\['extra'\]\['rates'\]\[1\], a numpy\.float64"):
        checkpoint(Engine(lambda engine, batch: None))
    assert torch.load(checkpoint.last_checkpoint, weights_only=False)["rates"] == [0.1, 0.2]


def test_nested_objects_and_the_handler_itself_load(tmp_path):
    trainer, model = counting_job()
    checkpoint = Checkpoint({"nets": [model, {"inner": model}]}, tmp_path / "nested", include_self=True)
    alone = Checkpoint({"model": model}, tmp_path / "alone", include_self=True)
    checkpoint.attach(trainer)
    alone.attach(trainer)
    trainer.run(range(2))

    first, second, third, fourth = (counting_job()[1] for _ in range(4))
    Checkpoint.load_objects({"nets": [first, {"inner": second}]}, checkpoint.last_checkpoint)
    alone.reload_objects({"model": third}, global_step=2)
    later = Checkpoint({"model": fourth}, tmp_path / "alone")
    Checkpoint.load_objects({"model": fourth, "checkpointer": later}, str(alone.last_checkpoint))
    assert [each.steps for each in (first, second, third, fourth)] == [2] * 4
    assert later.last_checkpoint == alone.last_checkpoint


def test_model_checkpoint_fires_the_saved_event_and_forgets_at_reset(tmp_path):
    trainer, model = counting_job()
    score_function = Checkpoint.get_default_score_fn("loss", -1)
    checkpoint, saved = ModelCheckpoint(tmp_path, "best", score_function, "neg", atomic=False), []
    trainer.register_events(Checkpoint.SAVED_CHECKPOINT)
    trainer.add_event_handler(STEP, lambda: trainer.state.metrics.update(loss=trainer.state.output))
    trainer.add_event_handler(STEP, checkpoint, {"net": model})
    trainer.add_event_handler(
        Checkpoint.SAVED_CHECKPOINT, lambda: saved.append(steps_in(checkpoint.last_checkpoint))
    )
    trainer.run([0.5, 0.25, 0.75])
    checkpoint.reset()
    trainer.run([1.5])
    assert saved == [1, 2, 4]
    assert names_in(tmp_path) == ["best_net_neg=-0.2500.pt", "best_net_neg=-1.5000.pt"]


def test_a_function_may_take_two_arguments_and_its_own_errors_are_not_hidden():
    trainer, model = counting_job()
    names = []
    Checkpoint({"model": model}, lambda state, name: names.append(name))(trainer)
    with pytest.raises(TypeError, match="has no len"):
        Checkpoint({"model": model}, lambda state, name, metadata=None: names.append(name) or len(1))(trainer)
    assert names == ["model_0.pt"] * 2


def test_text_in_a_name_stays_text(tmp_path):
    trainer, model = counting_job()
    for value in (0.5, 0.75):
        trainer.state.metrics["val/acc"] = value
        Checkpoint({"a{b}": model}, tmp_path, "../[x]*", "val/acc")(trainer)
    assert names_in(tmp_path) == [".._[x]*_a{b}_val_acc=0.7500.pt"]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"to_save": [1]}, TypeError, "to_save must be a dict"),
        ({"to_save": {"a": {"b": 1}}}, TypeError, r"to_save\['a'\]\['b'\] is a int, which has no state_dict"),
        ({"to_save": {}}, ValueError, "nothing to save"),
        ({"save_handler": 3}, TypeError, "save_handler must be"),
        ({"n_saved": 0}, ValueError, "n_saved must be at least 1"),
        ({"mode": "best"}, ValueError, "mode must be one of"),
        ({"mode": "min"}, ValueError, "needs a score"),
        ({"score_name": "f1"}, ValueError, "no metric 'f1'"),
        ({"save_on_rank": 1}, ValueError, "save_on_rank must be from 0 to 0"),
        ({"filename_pattern": "{epoch}.pt"}, ValueError, "filename_pattern may use"),
        ({"filename_pattern": "../{name}.pt"}, ValueError, "a file directly in"),
        ({"global_step_transform": lambda *_: "1"}, TypeError, "must return a number"),
        ({"resume": True}, ValueError, "needs the trainer in to_save"),
        ({"to_save": {"checkpointer": nn.Module()}, "include_self": True}, ValueError, "cannot have the key"),
    ],
)
def test_bad_arguments(tmp_path, options, error, text):
    trainer, model = counting_job()
    with pytest.raises(error, match=text):
        Checkpoint(**{"to_save": {"model": model}, "save_handler": tmp_path, **options})(trainer)
    assert names_in(tmp_path) == []


def test_resume_needs_a_folder_and_one_owner(tmp_path):
    to_save = {"trainer": counting_job()[0]}
    with pytest.raises(TypeError, match="needs a folder"):
        Checkpoint(to_save, print, resume=True)
    Checkpoint(to_save, tmp_path, resume=True)
    with pytest.raises(ValueError, match="already resumes"):
        Checkpoint(to_save, tmp_path, "other", resume=True)


def test_disk_saver_by_itself(tmp_path):
    DiskSaver(tmp_path)({"steps": torch.tensor(1)}, "a.pt")
    assert steps_in(tmp_path / "a.pt") == 1
    with pytest.raises(ValueError, match=r"already has checkpoints, such as a\.pt"):
        DiskSaver(tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        DiskSaver(tmp_path / "missing", create_dir=False)
    with pytest.raises(ValueError, match="must be zip files"):
        DiskSaver(tmp_path / "old", _use_new_zipfile_serialization=False)


def test_a_full_disk_is_named_at_whatever_byte_it_fills():
    class SmallDisk(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    for room in range(0, 5000, 97):  # noqa: B007
        with pytest.raises(OSError, match="No space left"):
            write(SmallDisk(), {"weight": torch.ones(1000), "bias": torch.ones(10)}, None, None, {})
