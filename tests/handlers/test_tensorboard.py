import math
import resource
import signal
from contextlib import contextmanager

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import global_step_from_engine

from instep.distributed import eval_loader, train_loader, world
from instep.handlers import Checkpoint, TensorBoard, Validation, evaluate
from instep.handlers.tensorboard import run_log
from instep.metrics import Accuracy

from event_files import (
    accumulated,
    event_files,
    scalars,
    steps,
    steps_in_the_default_loader,
    steps_on_the_server,
)
from helpers import error_of, exchanges_so_far, on_device

DATA = [0, 1, 2]


def make_trainer(offset=0.0):
    return Engine(lambda engine, batch: offset + engine.state.iteration)


def make_evaluator(score=0.5):
    evaluator = Engine(lambda engine, batch: (torch.ones(1), torch.ones(1)))
    evaluator.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(score=score))
    return evaluator


def logged_job(folder, offset=0.0, event=Events.EPOCH_COMPLETED):
    trainer, evaluator = make_trainer(offset), make_evaluator(offset)
    Validation(evaluator, [0], event=event).attach(trainer)
    TensorBoard(folder, hparams={"offset": offset}).attach(trainer)
    TensorBoard(folder, hparams={"offset": offset}).attach(evaluator)
    return trainer


def resume_from(trainer, iteration, max_epochs):
    trainer.load_state_dict({"iteration": iteration, "epoch_length": len(DATA), "max_epochs": max_epochs})
    trainer.run(DATA)


def test_a_job_leaves_one_file_with_each_step_once(ranks, tmp_path):
    def job():
        trainer = Engine(lambda engine, batch: on_device(engine.state.iteration + 100.0 * world().rank))
        evaluator = Engine(lambda engine, batch: (batch[0], batch[1]))
        Accuracy().attach(evaluator, "accuracy")
        TensorBoard(tmp_path).attach(trainer)
        TensorBoard(tmp_path).attach(evaluator)
        Validation(evaluator, eval_loader([(1, 1), (0, 1), (0, 0), (1, 1)], 1)).attach(trainer)
        trainer.run(DATA, max_epochs=2)

    ranks.run(job)
    assert len(event_files(tmp_path)) == 1
    assert scalars(tmp_path) == {
        "train/loss": [(step, step) for step in range(1, 7)],
        "validation/accuracy": [(3, 0.75), (6, 0.75)],
    }


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("rank", [0, 1])
def test_it_may_be_on_one_rank_only_and_never_communicates(ranks, tmp_path, rank):
    def job():
        before, trainer = exchanges_so_far(), make_trainer()
        if world().rank == rank:
            TensorBoard(tmp_path).attach(trainer)
        trainer.run(DATA)
        return exchanges_so_far() - before

    assert ranks.run(job) == [0] * ranks.size
    assert len(event_files(tmp_path)) == (rank == 0)


def test_nothing_is_made_before_the_first_event(tmp_path):
    logged_job(tmp_path / "logs")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every": 4}, [3, 4, 6, 8, 9]),
        ({"event": Events.EPOCH_COMPLETED}, [3, 6, 9]),
        ({"event": Events.EPOCH_COMPLETED, "every": 2}, [6, 9]),
        ({"event": Events.ITERATION_COMPLETED(once=2)}, [2, 3, 6, 9]),
    ],
)
def test_when_it_logs(tmp_path, options, expected):
    trainer = make_trainer()
    TensorBoard(tmp_path, **options).attach(trainer)
    trainer.run(DATA, max_epochs=3)
    assert steps(tmp_path) == {"train/loss": expected}


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        (torch.tensor(2.0, dtype=torch.bfloat16, requires_grad=True), {}, {"train/loss": 2}),
        ({"loss": 1, "kl": torch.tensor(2.0), "y": torch.ones(1)}, {}, {"train/loss": 1, "train/kl": 2}),
        ([{"loss": 3.0, "label": 1}, {"loss": 3.0, "label": 0}], {}, {"train/loss": 3}),
        ((torch.ones(2), 4.0), {}, {}),
        ((None, 4.0), {"output_transform": lambda output: output[1], "tag": "t"}, {"t/output": 4}),
        ((None, 4.0), {"output_transform": lambda output: {"a": output[1]}}, {"train/a": 4}),
        (None, {"state_attributes": ["epoch"]}, {"train/epoch": 2}),
        (math.inf, {}, {"train/loss": math.inf}),
    ],
)
def test_what_it_logs_of_the_output(tmp_path, output, options, expected):
    trainer = Engine(lambda engine, batch: output)
    TensorBoard(tmp_path, **options).attach(trainer)
    trainer.run([0], max_epochs=2)
    assert {tag: points[-1][1] for tag, points in scalars(tmp_path).items()} == expected


def test_learning_rates(tmp_path):
    groups = [{"params": [torch.ones(1)], "lr": rate} for rate in (0.5, 0.25)]
    trainer = Engine(lambda engine, batch: None)
    TensorBoard(tmp_path, "one", optimizer=torch.optim.SGD(groups[:1])).attach(trainer)
    TensorBoard(tmp_path, "two", optimizer=torch.optim.SGD(groups)).attach(trainer)
    trainer.run([0])
    assert scalars(tmp_path) == {
        "one/lr": [(1, 0.5)],
        "two/lr/group_0": [(1, 0.5)],
        "two/lr/group_1": [(1, 0.25)],
    }


def test_a_metric_is_plotted_where_it_was_computed(tmp_path):
    trainer = Engine(lambda engine, batch: None)
    TensorBoard(tmp_path).attach(trainer)
    state = trainer.state
    trainer.on(Events.EPOCH_COMPLETED)(lambda: state.metrics.update(by_epoch=state.epoch))
    trainer.on(Events.ITERATION_COMPLETED)(lambda: state.metrics.update(running=state.iteration * 0.0))
    trainer.on(Events.COMPLETED)(lambda: state.metrics.update(by_run=7))
    trainer.run(DATA, max_epochs=2)
    assert scalars(tmp_path) == {
        "train/by_epoch": [(3, 1), (6, 2)],
        "train/running": [(step, 0) for step in range(1, 7)],
        "train/by_run": [(6, 7)],
    }


def test_metric_names_choose_and_a_wrong_one_warns(tmp_path):
    evaluator = make_evaluator()
    evaluator.on(Events.EPOCH_COMPLETED)(lambda: evaluator.state.metrics.update(other=1))
    TensorBoard(tmp_path, metric_names=["score", "scor"]).attach(evaluator)
    with pytest.warns(UserWarning, match=r"has \['scor'\].*\['score', 'other'\]"):
        evaluator.run([0])
    assert list(scalars(tmp_path)) == ["evaluation/score"]


def test_hyperparameters(tmp_path):
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    trainer = make_trainer()
    hparams = {"lr": 0.1, "amp": True, "model": {"name": "mlp", "widths": [8, 4]}, "seed": None}
    TensorBoard(tmp_path, hparams=hparams).attach(trainer)
    trainer.run(DATA)
    [content] = accumulated(tmp_path).PluginTagToContent("hparams").values()
    stored = parse_session_start_info_plugin_data(content).hparams
    assert {name: getattr(value, value.WhichOneof("kind")) for name, value in stored.items()} == {
        "lr": 0.1,
        "amp": True,
        "model/name": "mlp",
        "model/widths": "[8, 4]",
        "seed": "None",
    }
    assert len(event_files(tmp_path)) == 1


def test_an_evaluator_that_is_run_by_hand_finds_its_trainer(tmp_path):
    trainer, evaluator, board = make_trainer(), make_evaluator(), TensorBoard(tmp_path)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))
    board.attach(trainer)
    board.attach(evaluator)
    trainer.run(DATA, max_epochs=2)
    assert steps(tmp_path) == {"train/loss": [1, 2, 3, 4, 5, 6], "validation/score": [3, 6]}


def test_global_step_transform(tmp_path):
    trainer, evaluator = make_trainer(), make_evaluator()
    Validation(evaluator, [0]).attach(trainer)
    TensorBoard(tmp_path, global_step_transform=global_step_from_engine(trainer)).attach(evaluator)
    TensorBoard(tmp_path, global_step_transform=lambda engine, _: 10 * engine.state.iteration).attach(trainer)
    resume_from(trainer, 0, max_epochs=2)
    resume_from(trainer, 3, max_epochs=3)
    assert steps(tmp_path) == {"train/loss": list(range(10, 100, 10)), "validation/score": [1, 2, 3]}


def test_a_later_evaluation_leaves_the_training_as_it_is(tmp_path, monkeypatch):
    logged_job(tmp_path).run(DATA, max_epochs=2)
    before = steps(tmp_path)
    monkeypatch.setattr(run_log, "_logs", {})
    evaluator = make_evaluator()
    TensorBoard(tmp_path).attach(evaluator)
    evaluate(evaluator, [0])
    evaluate(evaluator, [0])
    assert steps(tmp_path) == steps_on_the_server(tmp_path) == {**before, "evaluation/score": [6, 7]}


def test_two_evaluators_with_one_tag_warn(tmp_path):
    trainer, other = logged_job(tmp_path), make_evaluator()
    Validation(other, [0]).attach(trainer)
    TensorBoard(tmp_path).attach(other)
    with pytest.warns(UserWarning, match="validation/score has a value at step 3") as caught:
        trainer.run(DATA, max_epochs=2)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_new_process", [False, True])
@pytest.mark.parametrize("iteration", [0, 3, 4])
def test_after_a_resume_no_step_appears_twice(tmp_path, monkeypatch, iteration, is_new_process):
    logged_job(tmp_path).run(DATA, max_epochs=4)
    if is_new_process:
        monkeypatch.setattr(run_log, "_logs", {})
    resume_from(logged_job(tmp_path, offset=100), iteration, max_epochs=3)
    assert scalars(tmp_path) == {
        "train/loss": [(step, step + 100 * (step > iteration)) for step in range(1, 10)],
        "validation/score": [(step, 100 * (step > iteration)) for step in (3, 6, 9)],
    }
    assert steps_on_the_server(tmp_path) == steps(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("iteration", [0, 3])
def test_a_validation_at_the_start_appears_once(tmp_path, iteration):
    event = Events.STARTED | Events.EPOCH_COMPLETED
    logged_job(tmp_path, event=event).run(DATA, max_epochs=2)
    resume_from(logged_job(tmp_path, event=event), iteration, max_epochs=2)
    assert steps(tmp_path) == {"train/loss": [1, 2, 3, 4, 5, 6], "validation/score": [0, 3, 6]}


def test_a_job_that_crashes_and_resumes_from_its_checkpoint(ranks, tmp_path):
    def job(offset, crash_at):
        trainer = logged_job(tmp_path / "logs", offset)
        saver = Checkpoint({"trainer": trainer}, tmp_path / "saved", resume=True)
        saver.attach(trainer, event=Events.ITERATION_COMPLETED(every=6))
        trainer.on(Events.ITERATION_STARTED(once=crash_at))(lambda: 1 / 0)
        return error_of(lambda: trainer.run(train_loader(range(15), 5), max_epochs=4))

    assert all("ZeroDivisionError" in error for error in ranks.run(job, 0, 11))
    assert ranks.run(job, 100, 99) == [None] * ranks.size
    assert ranks.warnings == [[]] * ranks.size
    assert scalars(tmp_path / "logs") == {
        "train/loss": [(step, step + 100 * (step > 6)) for step in range(1, 13)],
        "validation/score": [(3, 0), (6, 0), (9, 100), (12, 100)],
    }


@pytest.mark.parametrize("without_old_file", [False, True])
def test_every_loader_hides_old_steps_that_the_resumed_run_skips(tmp_path, monkeypatch, without_old_file):
    def run(start, end, results):
        trainer = Engine(lambda engine, batch: engine.state.metrics.update(results.get(batch, {})))
        TensorBoard(tmp_path, output_transform=float).attach(trainer)
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: trainer.state.metrics.clear())
        trainer.load_state_dict({"iteration": start, "epoch_length": end, "max_epochs": 1})
        trainer.run(range(start + 1, end + 1))

    def results(*names):
        return {"score": 1.0, "matrix": torch.eye(2)} | dict.fromkeys(names, 1.0)

    run(0, 8, {4: results(), 8: results("lost")})
    [old_file] = event_files(tmp_path)
    monkeypatch.setattr(run_log, "_logs", {})
    run(4, 9, {9: results("new")})
    if without_old_file:
        old_file.unlink()

    kept = [9] if without_old_file else [4, 9]
    assert steps(tmp_path) == steps_on_the_server(tmp_path) == {"train/score": kept, "train/new": [9]}
    shown = steps_in_the_default_loader(tmp_path, lambda found: {"train/new", "train/matrix"} <= found.keys())
    assert shown == {"train/score": kept, "train/matrix": kept, "train/new": [9]}


def test_a_relative_folder_stays_where_it_was(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    trainer = logged_job("logs")
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: monkeypatch.chdir("elsewhere"))
    trainer.run(DATA)
    assert [path.parent for path in event_files(tmp_path)] == [tmp_path / "logs"]
    assert steps(tmp_path / "logs")["train/loss"] == [1, 2, 3]


def test_an_evaluator_in_a_folder_of_its_own_resumes_too(tmp_path):
    for score, iteration in enumerate([0, 3]):
        trainer, evaluator = make_trainer(), make_evaluator(score)
        Validation(evaluator, [0]).attach(trainer)
        TensorBoard(tmp_path).attach(evaluator)
        resume_from(trainer, iteration, max_epochs=3)
    assert scalars(tmp_path) == {"validation/score": [(3, 0), (6, 1), (9, 1)]}


def test_a_resume_gets_past_the_torn_end_of_a_file(tmp_path, monkeypatch):
    logged_job(tmp_path).run(DATA, max_epochs=2)
    [path] = event_files(tmp_path)
    path.write_bytes(path.read_bytes()[:-9])
    monkeypatch.setattr(run_log, "_logs", {})
    resume_from(logged_job(tmp_path), 3, max_epochs=2)
    assert steps(tmp_path) == {"train/loss": [1, 2, 3, 4, 5, 6], "validation/score": [3, 6]}


def test_an_error_loses_nothing_and_is_not_swallowed(tmp_path):
    trainer = Engine(lambda engine, batch: 1 / batch)
    TensorBoard(tmp_path).attach(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.run([1, 2, 0])
    assert scalars(tmp_path) == {"train/loss": [(1, 1), (2, 0.5)]}


@contextmanager
def files_limited_to(size):
    """The system writes a part of what crosses the limit and then fails, as it does on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_gives_one_warning_and_logging_goes_on_once_there_is_room(tmp_path):
    trainer = make_trainer()
    TensorBoard(tmp_path).attach(trainer)
    with pytest.warns(UserWarning, match="cannot write") as caught, files_limited_to(300) as make_room:
        trainer.add_event_handler(Events.ITERATION_STARTED(once=98), make_room)
        trainer.run(range(100))
    assert len(caught) == 1
    logged = steps(tmp_path)["train/loss"]
    assert 3 < len(logged) < 20
    assert logged == [*range(1, len(logged) - 2), 98, 99, 100]


def test_all_ranks_go_on_when_the_log_cannot_be_written(ranks, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot write"):
        iterations = ranks.run(lambda: logged_job(tmp_path / "file/logs").run(DATA, max_epochs=5).iteration)
    assert iterations == [15] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [1] + [0] * (ranks.size - 1)


@pytest.mark.ranks(min_size=2, max_size=2)
def test_the_others_hear_of_an_error_on_rank_0(ranks, tmp_path):
    def job():
        trainer = logged_job(tmp_path)
        TensorBoard(tmp_path, output_transform=lambda output: 1 / 0).attach(trainer)
        return error_of(trainer.run, DATA)

    assert all("ZeroDivisionError" in error for error in ranks.run(job))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_dir": None}, "log_dir must be a path"),
        ({"log_dir": "nowhere://bucket/logs"}, "no driver for nowhere://"),
        ({"tag": 1}, "tag must be"),
        ({"metric_names": "loss"}, "metric_names must be"),
        ({"output_transform": 1}, "output_transform must be callable"),
        ({"optimizer": 0.1}, "optimizer must have"),
        ({"hparams": [1]}, "hparams must be"),
        ({"class_names": ["a", "a"]}, "must all differ"),
        ({"every": 0}, "every must be at least 1"),
        ({"every": 2, "event": Events.EPOCH_COMPLETED(every=2)}, "one plain event"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TensorBoard(**{"log_dir": "logs", **options})
