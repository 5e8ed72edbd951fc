"""Ways in which ignite's handlers are imported and used, beyond their arguments."""

import importlib
import io
import logging
import pkgutil

import ignite.handlers
import pytest
import torch
from ignite.engine import Engine, Events

import instep.handlers
from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver, EarlyStopping, ProgressBar, TerminateOnNan, TimeLimit

from checkpoints import counting_job, names_in, steps_in
from helpers import run_python

STEP = Events.ITERATION_COMPLETED
REWRITTEN = {
    *("Checkpoint", "DiskSaver", "EarlyStopping", "ModelCheckpoint"),
    *("ProgressBar", "TerminateOnNan", "TimeLimit"),
}
MODULES = ["", *(f".{found.name}" for found in pkgutil.iter_modules(ignite.handlers.__path__))]


def idle():
    return Engine(lambda engine, batch: None)


@pytest.mark.parametrize("module", MODULES)
def test_each_of_ignites_names_imports_from_its_module(module):
    theirs, ours = (
        importlib.import_module(f"{library}.handlers{module}") for library in ("ignite", "instep")
    )
    defined = [
        name for name, value in vars(theirs).items() if getattr(value, "__module__", 0) == theirs.__name__
    ]
    names = [name for name in [*getattr(theirs, "__all__", []), *defined] if not name.startswith("_")]
    assert names
    for name in names:
        assert getattr(ours, name) is getattr(instep.handlers if name in REWRITTEN else theirs, name)
        assert (getattr(ours, name) is getattr(theirs, name)) == (name not in REWRITTEN)


@pytest.mark.slow
def test_the_import_system_finds_those_modules_before_anything_is_imported():
    paths = ["instep.metrics.accuracy", "instep.metrics.regression.r2_score", "instep.handlers.tqdm_logger"]
    code = f"from importlib.util import find_spec; print([find_spec(path).name for path in {paths}])"
    assert run_python("-c", code).strip() == str(paths)


@pytest.mark.parametrize(
    "change",
    [
        {"n_saved": 3},
        {"n_saved": None},
        {"global_step_transform": lambda engine, event: 10 * engine.state.iteration},
        {"score_function": lambda engine: -engine.state.iteration},
        {"score_function": lambda engine: 1, "greater_or_equal": True, "score_name": "one"},
        {"include_self": True, "filename_prefix": "run", "ext": "pth"},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_changed_attribute_takes_effect_as_in_ignite(tmp_path, change):
    def files(library):
        (trainer, model), folder = counting_job(), tmp_path / library.__name__
        checkpoint = library.Checkpoint({"model": model}, folder)
        for name, value in change.items():
            setattr(checkpoint, name, value)
        trainer.add_event_handler(STEP, checkpoint)
        trainer.run(range(5))
        return {name: (steps_in(folder / name), len(torch.load(folder / name))) for name in names_in(folder)}

    assert files(instep.handlers) == files(ignite.handlers)


def test_attributes_may_change_in_the_middle_of_a_run(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        checkpoint = Checkpoint({"model": model}, tmp_path / "first")
        checkpoint.attach(trainer, event=STEP)
        trainer.on(STEP(once=2))(lambda: setattr(checkpoint, "n_saved", 2))
        trainer.on(STEP(once=4))(lambda: setattr(checkpoint, "save_handler", tmp_path / "second"))
        trainer.on(STEP(once=5))(lambda: setattr(checkpoint, "save_on_rank", world().size - 1))
        trainer.run(range(6))
        return checkpoint.last_checkpoint

    assert ranks.run(job) == [tmp_path / "second/model_6.pt"] * ranks.size
    assert names_in(tmp_path / "first") == ["model_2.pt", "model_3.pt"]
    assert names_in(tmp_path / "second") == ["model_5.pt", "model_6.pt"]


def test_files_that_were_saved_for_good_outlast_a_later_limit(tmp_path):
    trainer, model = counting_job()
    checkpoint = Checkpoint({"model": model}, tmp_path, n_saved=None)
    checkpoint.attach(trainer, event=STEP)
    trainer.on(STEP(once=3))(lambda: setattr(checkpoint, "n_saved", 1))
    trainer.run(range(5))
    assert names_in(tmp_path) == ["model_1.pt", "model_2.pt", "model_5.pt"]


def test_a_bad_attribute_is_refused_and_changes_nothing(tmp_path):
    checkpoint = Checkpoint({"trainer": idle()}, tmp_path, resume=True)
    for name, value in [("n_saved", 0), ("save_handler", print), ("score_function", 3)]:
        before = getattr(checkpoint, name)
        with pytest.raises((TypeError, ValueError), match=f"{name}|needs a folder"):
            setattr(checkpoint, name, value)
        assert getattr(checkpoint, name) is before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "change",
    [
        {"min_delta": 5},
        {"min_delta": 0.4, "min_delta_mode": "rel"},
        {"min_delta": 1.5, "cumulative_delta": True},
        {"score_function": lambda engine: 1, "patience": 4},
        {"mode": "min"},
    ],
    ids=lambda change: "-".join(change),
)
def test_early_stoppings_attributes_take_effect_as_in_ignite(change):
    def last_epoch(library):
        trainer = idle()
        stopper = library.EarlyStopping(2, lambda engine: engine.state.epoch, trainer)
        for name, value in change.items():
            setattr(stopper, name, value)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, stopper)
        return trainer.run([0], max_epochs=20).epoch, [getattr(stopper, name) for name in change]

    assert last_epoch(instep.handlers) == last_epoch(ignite.handlers)


def test_early_stoppings_trainer_may_be_set():
    trainer, evaluator = idle(), idle()
    stopper = EarlyStopping(1, lambda engine: 0, idle())
    stopper.attach(evaluator)
    stopper.trainer = trainer
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    assert trainer.run([0], max_epochs=9).epoch == 2


@pytest.mark.parametrize(
    "build", [lambda: EarlyStopping(1, lambda engine: 0), TerminateOnNan, lambda: TimeLimit(1e-9)]
)
def test_a_handler_logs_on_its_logger(build, caplog):
    trainer, handler = Engine(lambda engine, batch: float("nan")), build()
    assert handler.logger is logging.getLogger("instep")
    handler.logger = logging.getLogger("mine")
    handler.attach(trainer)
    with caplog.at_level(logging.INFO, "mine"):
        trainer.run([0], max_epochs=3)
    assert [record.name for record in caplog.records if "stops the run" in record.message] == ["mine"]


@pytest.mark.parametrize("event", [Events.COMPLETED, Events.EPOCH_COMPLETED])
@pytest.mark.parametrize("is_on_trainer", [False, True])
def test_an_attached_handler_can_be_removed(tmp_path, event, is_on_trainer):
    (trainer, model), evaluator = counting_job(), idle()
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    engine = trainer if is_on_trainer else evaluator
    for handler in (EarlyStopping(1, lambda engine: 0, trainer), Checkpoint({"model": model}, tmp_path)):
        handler.attach(engine)
        assert engine.has_event_handler(handler, event)
        engine.remove_event_handler(handler, event)
    assert (trainer.run([0], max_epochs=5).epoch, names_in(tmp_path)) == (5, [])


def test_a_bar_is_drawn_into_the_file_that_it_is_given():
    trainer, file = idle(), io.StringIO()
    ProgressBar(file=file, mininterval=0).attach(trainer)
    trainer.run(range(3), max_epochs=2)
    assert "Epoch [2/2]: [3/3] 100%" in file.getvalue()


def test_a_newer_pickle_protocol_saves_and_warns_that_it_cannot_resume(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        saver = DiskSaver(tmp_path, require_empty=False, pickle_protocol=4)
        Checkpoint({"model": model}, saver).attach(trainer)
        trainer.run(range(2), max_epochs=2)

    with pytest.warns(UserWarning, match="pickle_protocol.*cannot resume"):
        ranks.run(job)
    assert names_in(tmp_path) == ["model_4.pt"]
    assert torch.load(tmp_path / "model_4.pt", weights_only=False)["steps"] == 4


def test_a_new_to_save_is_also_what_resumes(tmp_path):
    for max_epochs in (2, 3):
        trainer, model = counting_job()
        checkpoint = Checkpoint({"trainer": trainer}, tmp_path, resume=True)
        checkpoint.to_save = {"trainer": trainer, "model": model}
        trainer.run([0], max_epochs=max_epochs)
    assert (trainer.seen, model.steps) == ([0], 3)
    with pytest.raises(ValueError, match="must keep the trainer"):
        checkpoint.to_save = {"model": model}


def test_a_new_limit_does_not_let_a_worse_score_overwrite_the_best(tmp_path):
    trainer, model = counting_job()
    score = lambda engine: engine.state.output  # noqa: E731
    checkpoint = Checkpoint({"model": model}, tmp_path, "", score, n_saved=None, filename_pattern="best.pt")
    checkpoint.attach(trainer, event=STEP)
    trainer.on(STEP(once=2))(lambda: setattr(checkpoint, "n_saved", 1))
    trainer.run([9, 1])
    assert steps_in(checkpoint.last_checkpoint) == 1


def test_early_stopping_with_a_trainer_needs_no_engine():
    stopper = EarlyStopping(1, lambda _: 0, trainer := idle())
    for _ in range(2):
        stopper(None)
    assert trainer.should_terminate
