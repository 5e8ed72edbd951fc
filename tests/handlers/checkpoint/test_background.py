"""A background save holds the state of its step, and all ranks learn at one step how it went."""

import threading
import time
from itertools import count

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver, ModelCheckpoint, Validation, global_step_from_engine
from instep.handlers.checkpoint.host_copy import Buffers

from checkpoints import counting_job, names_in, preempt, steps_in
from helpers import error_of, run_python

STEP = Events.ITERATION_COMPLETED


class Gated(DiskSaver):
    """It writes only once the gate is open. With an error, it then raises that."""

    def __init__(self, folder, error=None, seconds=30):
        super().__init__(folder, require_empty=False)
        self.gate, self.error, self.seconds, self.begun = threading.Event(), error, seconds, []

    def __call__(self, checkpoint, filename, metadata=None):
        self.begun.append(filename)
        self.gate.wait(self.seconds)
        if self.error:
            raise self.error
        super().__call__(checkpoint, filename, metadata)


def slow(folder, error=None):
    return Gated(folder, error, seconds=0.2)


def endless():
    for step in count():
        time.sleep(0.01)
        yield step


def test_training_goes_on_and_the_file_has_the_state_of_its_step(ranks, tmp_path):
    def job():
        (trainer, model), saver, seen = counting_job(), Gated(tmp_path), []
        checkpoint = Checkpoint({"trainer": trainer, "model": model}, saver, background=True)
        checkpoint.attach(trainer, event=STEP(once=2))

        @trainer.on(STEP(once=5))
        def open_the_gate():
            seen.append((checkpoint.last_checkpoint, names_in(tmp_path)))
            world().barrier()
            saver.gate.set()

        @trainer.on(Checkpoint.SAVED_CHECKPOINT)
        def saved():
            seen.append((checkpoint.last_checkpoint.name, names_in(tmp_path)))
            trainer.terminate()

        return seen, trainer.run(endless(), epoch_length=5000).iteration

    with pytest.warns(UserWarning, match="last_checkpoint is about to change"):
        results = ranks.run(job)
    assert results[0][0] == [(None, []), ("checkpoint_2.pt", ["checkpoint_2.pt"])]
    assert results == [results[0]] * ranks.size and results[0][1] < 5000
    assert steps_in(tmp_path / "checkpoint_2.pt") == 2
    assert torch.load(tmp_path / "checkpoint_2.pt")["trainer"]["iteration"] == 2


def test_a_failed_write_raises_on_all_ranks_at_one_step_and_removes_nothing(ranks, tmp_path):
    def job():
        (trainer, model), saver = counting_job(), slow(tmp_path)
        checkpoint = Checkpoint({"trainer": trainer, "model": model}, saver, background=True)
        checkpoint.attach(trainer, event=STEP(once=[1, 3]))
        trainer.on(Checkpoint.SAVED_CHECKPOINT)(lambda: setattr(saver, "error", OSError("No room")))
        error = error_of(lambda: trainer.run(endless(), epoch_length=5000))
        return "No room" in error, trainer.state.iteration, checkpoint.last_checkpoint.name

    results = ranks.run(job)
    assert results == [(True, results[0][1], "checkpoint_1.pt")] * ranks.size and results[0][1] < 5000
    assert names_in(tmp_path) == ["checkpoint_1.pt"]


def test_a_preemption_waits_for_the_write_and_saves_its_own_step(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        to_save = {"trainer": trainer, "model": model}
        checkpoint = Checkpoint(to_save, slow(tmp_path), n_saved=2, resume=True, background=True)
        checkpoint.attach(trainer, event=STEP(once=2))
        preempt(trainer, STEP(once=3))
        trainer.run(range(5))
        return {name: steps_in(tmp_path / name) for name in names_in(tmp_path)}

    assert ranks.run(job) == [{"checkpoint_2.pt": 2, "checkpoint_3.pt": 3}] * ranks.size


@pytest.mark.parametrize("error", [None, OSError("No room")])
@pytest.mark.parametrize("ending", ["none", "terminate", "interrupt"])
def test_the_end_of_a_run_waits(tmp_path, ending, error):
    trainer, model = counting_job()
    checkpoint = Checkpoint({"model": model}, slow(tmp_path, error), background=True)
    trainer.add_event_handler(STEP(once=1), checkpoint)
    trainer.add_event_handler(STEP(once=2), getattr(trainer, ending, lambda: None))
    assert error_of(trainer.run, range(3)) == (error and "OSError: No room")
    assert names_in(tmp_path) == ([] if error else ["model_1.pt"])


def test_at_most_one_save_is_in_flight_and_each_has_its_own_values(tmp_path):
    (trainer, model), files = counting_job(), []
    Checkpoint({"model": model}, tmp_path, n_saved=None, background=True).attach(trainer, event=STEP)
    trainer.on(Events.ITERATION_STARTED)(lambda: files.append(len(list(tmp_path.glob("*.pt")))))
    trainer.run(range(20))
    assert all(step - 1 <= each <= step for step, each in enumerate(files))
    assert [steps_in(tmp_path / f"model_{step}.pt") for step in range(1, 21)] == list(range(1, 21))


def test_plain_values_are_copied_too(tmp_path):
    class History:
        losses = [1]  # noqa: RUF012

        def state_dict(self):
            return {"losses": self.losses, "seen": self.seen}

    (history := History()).seen, saver = {1}, Gated(tmp_path)
    (checkpoint := Checkpoint({"history": history}, saver, background=True))(counting_job()[0])
    history.losses.append(2), history.seen.add(2), saver.gate.set()
    checkpoint.wait()
    assert torch.load(checkpoint.last_checkpoint) == {"losses": [1], "seen": {1}}


def test_a_validation_does_not_wait_for_its_best_file(ranks, tmp_path):
    def job():
        (trainer, model), saver, scores = counting_job(), Gated(tmp_path), iter([3, 1, 5])
        evaluator, seen = Engine(lambda engine, batch: None), []
        Validation(evaluator, range(1 + world().rank)).attach(trainer)
        best = Checkpoint({"model": model}, saver, score_function=lambda _: next(scores), background=True)
        best.attach(evaluator)
        trainer.on(STEP(once=3))(
            lambda: (seen.extend(names_in(tmp_path)), world().barrier(), saver.gate.set())
        )
        trainer.run(range(2), max_epochs=3)
        return seen, names_in(tmp_path), steps_in(best.last_checkpoint)

    assert ranks.run(job) == [([], ["model_5.pt"], 6)] * ranks.size


@pytest.mark.ranks(max_size=2)
@pytest.mark.parametrize("error", [None, OSError("No room")], ids=["saved", "failed"])
@pytest.mark.parametrize(
    "options", [{}, {"background": True}, {"background": True, "sharded": True}], ids=",".join
)
def test_a_file_to_resume_from_never_gets_ahead_of_a_best_file(ranks, tmp_path, options, error):
    class Watched(Gated):
        def __call__(self, *arguments):
            time.sleep(0.2)
            assert not list(tmp_path.glob("checkpoint*"))
            super().__call__(*arguments)

    def job():
        (trainer, model), saver = counting_job(), Watched(tmp_path, error, seconds=0)
        best = Checkpoint({"model": model}, saver, score_function=lambda _: 7, background=True)
        latest = Checkpoint({"trainer": trainer, "model": model}, tmp_path, n_saved=2, resume=True, **options)
        for each in (best, latest):
            each.attach(trainer, event=STEP(once=1))
        return error_of(trainer.run, range(2))

    assert all("No room" in each if error else each is None for each in ranks.run(job))
    saved = [name for name in names_in(tmp_path) if not name.startswith(".")]
    assert saved == ([] if error else ["checkpoint_1.pt", "checkpoint_2.pt", "model_7.pt"])


def test_a_handler_of_completed_gets_the_best_file(tmp_path):
    (trainer, model), seen = counting_job(), []
    trainer.on(Events.COMPLETED)(lambda: seen.append(steps_in(best.last_checkpoint)))
    best = Checkpoint({"model": model}, slow(tmp_path), score_function=lambda _: model.steps, background=True)
    best.attach(trainer)
    trainer.run([0], max_epochs=2)
    assert seen == [2]


def test_the_state_of_a_checkpoint_in_to_save_has_its_latest_file(tmp_path):
    trainer, model = counting_job()
    best = Checkpoint({"model": model}, slow(tmp_path), score_function=lambda _: 7, background=True)
    latest = Checkpoint({"trainer": trainer, "best": best}, tmp_path, background=True)
    best.attach(trainer), latest.attach(trainer)
    trainer.run([0])
    assert torch.load(latest.last_checkpoint)["best"] == best.state_dict()


def test_ranks_may_take_different_numbers_of_steps(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        step = global_step_from_engine(trainer)
        checkpoint = Checkpoint({"model": model}, slow(tmp_path), global_step_transform=step, background=True)
        checkpoint.attach(trainer)
        trainer.run(range(2 + world().rank), max_epochs=2)
        return checkpoint.last_checkpoint.name

    assert ranks.run(job) == ["model_2.pt"] * ranks.size


def test_an_exception_lets_the_write_finish(tmp_path):
    trainer, model = counting_job()
    Checkpoint({"model": model}, slow(tmp_path), background=True).attach(trainer, event=STEP(once=1))
    trainer.on(STEP(once=2))(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.run(range(3))
    assert names_in(tmp_path) == ["model_1.pt"]


def test_a_failure_that_nobody_waits_for_is_logged(tmp_path, caplog):
    trainer, model = counting_job()
    Checkpoint({"model": model}, slow(tmp_path, OSError("No room")), background=True)(trainer)
    for thread in threading.enumerate():
        if thread.name == "instep-checkpoint":
            thread.join()
    assert "Checkpoint did not save model_0.pt: OSError: No room" in caplog.text


@pytest.mark.slow
def test_the_process_does_not_end_before_the_write_or_shut_down_its_executors(tmp_path):
    script = f"""
import time, torch
from concurrent.futures import ThreadPoolExecutor
from ignite.engine import Engine
from instep.handlers import Checkpoint

def save(state, name):
    time.sleep(1)
    ThreadPoolExecutor().submit(torch.save, state, {str(tmp_path)!r} + "/" + name).result()

Checkpoint({{"model": torch.nn.Linear(1, 1)}}, save, background=True)(Engine(lambda engine, batch: None))
"""
    run_python("-c", script)
    assert names_in(tmp_path) == ["model_0.pt"]


def test_a_function_may_keep_what_it_is_given():
    (trainer, model), kept = counting_job(), []
    Checkpoint({"model": model}, lambda state, name: kept.append(state), background=True).attach(
        trainer, event=STEP
    )
    trainer.run(range(3))
    assert [state["steps"] for state in kept] == [1, 2, 3]


def test_model_checkpoint_takes_both_options(tmp_path):
    trainer, model = counting_job()
    trainer.add_event_handler(
        STEP, ModelCheckpoint(tmp_path, sharded=True, background=True), {"model": model}
    )
    trainer.run(range(3))
    assert [(path.name, path.is_dir()) for path in tmp_path.iterdir()] == [("model_3.pt", True)]


@pytest.mark.ranks(min_size=2)
def test_ranks_must_agree_on_it(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        return error_of(Checkpoint({"model": model}, tmp_path, background=world().rank == 1), trainer)

    assert all("MismatchError" in each for each in ranks.run(job))


def test_the_memory_of_one_save_serves_the_next(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    buffers, tensors = Buffers(), [torch.ones(3), torch.zeros(3), torch.arange(1 << 22).reshape(4, -1).t()]
    with torch.inference_mode(), buffers.copier() as copy:
        first = [copy(each + 1) for each in tensors]
    with buffers.copier() as copy:
        second = list(map(copy, tensors))
    assert {each.data_ptr() for each in first} == {each.data_ptr() for each in second}
    assert all(map(torch.equal, second, tensors))
