"""Files from unusual moments, and runs that are no training: each resumes rightly, or says why not."""

from contextlib import suppress

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import FastaiLRFinder, PiecewiseLinear
from torch import nn

from instep.distributed import train_loader
from instep.handlers import Checkpoint

from checkpoints import counting_job, names_in, preempt

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEP = Events.ITERATION_COMPLETED


@pytest.mark.parametrize("skips_completed", [False, True])
@pytest.mark.parametrize("data", [lambda: range(4), lambda: train_loader(torch.arange(20), 5)])
def test_an_epoch_that_was_ended_at_the_step_of_the_file_stays_ended(ranks, tmp_path, data, skips_completed):
    def run(folder, stop_at):
        trainer, _ = counting_job()
        for event in (Events.TERMINATE_SINGLE_EPOCH, Events.EPOCH_COMPLETED):
            trainer.add_event_handler(
                event, lambda _, event=event, **more: trainer.seen.append((event.name, more))
            )
        trainer.add_event_handler(STEP(once=2), lambda: trainer.terminate_epoch(skips_completed))
        Checkpoint({"trainer": trainer}, tmp_path / folder, resume=True)
        preempt(trainer, STEP(once=stop_at))
        trainer.run(data(), max_epochs=2)
        return trainer.seen

    for whole, parts in ranks.run(lambda: (run("whole", 99), run("parts", 2) + run("parts", 99))):
        assert parts == whole


@pytest.mark.parametrize(("event", "steps"), [(Events.ITERATION_STARTED, 5), (STEP, 6)])
@pytest.mark.parametrize("skips_completed", [False, True])
@pytest.mark.parametrize("data", [lambda: range(4), lambda: train_loader(torch.arange(20), 5)])
def test_a_run_whose_last_epoch_was_ended_early_is_finished(tmp_path, data, skips_completed, event, steps):
    def run(folder, epochs):
        trainer, _ = counting_job()
        trainer.add_event_handler(event(once=6), lambda: trainer.terminate_epoch(skips_completed))
        Checkpoint({"trainer": trainer}, tmp_path / folder, resume=True)
        trainer.run(data(), max_epochs=epochs)
        return trainer.seen

    first, again, longer = run("parts", 2), run("parts", 2), run("parts", 3)
    assert (len(first), again) == (steps, [])
    assert first + longer == run("whole", 3)


def stopped_at(folder, event, set_up):
    trainer, model = counting_job()
    to_save = {"trainer": trainer, "model": model}
    set_up(trainer, to_save)
    Checkpoint(to_save, folder, resume=True)
    if event is not None:
        preempt(trainer, event)
    trainer.run(range(4))
    return trainer.seen


def scheduling(trainer, to_save):
    optimizer = torch.optim.SGD(to_save["model"].parameters())
    to_save["scheduler"] = PiecewiseLinear(optimizer, "lr", [(0, 1.0), (4, 0.0)])
    trainer.add_event_handler(Events.ITERATION_STARTED, to_save["scheduler"])


def drawing(trainer, to_save):
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: torch.rand(()))


@pytest.mark.parametrize(
    ("set_up", "what"), [(scheduling, r"to_save\['scheduler'\]"), (drawing, "the random")]
)
def test_handlers_of_iteration_started_that_act_twice_are_reported(tmp_path, set_up, what):
    stopped_at(tmp_path, Events.ITERATION_STARTED(once=2), set_up)
    with pytest.warns(UserWarning, match=f"run twice for one step, and have changed {what}"):
        assert stopped_at(tmp_path, None, set_up) == [1, 2, 3]


def test_those_that_change_nothing_are_not(tmp_path):
    def reading(trainer, to_save):
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: to_save["model"].steps.item())

    stopped_at(tmp_path, Events.ITERATION_STARTED(once=2), reading)
    assert stopped_at(tmp_path, None, reading) == [1, 2, 3]


def test_a_file_from_the_middle_of_a_step_is_reported(tmp_path):
    def build():
        trainer = Engine(lambda engine, batch: 1 / batch)
        return trainer, Checkpoint({"trainer": trainer}, tmp_path, resume=True)

    trainer, checkpoint = build()
    with suppress(ZeroDivisionError):
        trainer.run([1, 0, 1])
    checkpoint(trainer)
    with pytest.warns(UserWarning, match="in the middle of a step, which is now done again"):
        assert build()[0].run([1, 1, 1]).iteration == 3


def test_the_trial_of_a_rate_finder_is_neither_saved_nor_resumed(tmp_path):
    def run(epochs):
        trainer, model = counting_job()
        objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        Checkpoint({"trainer": trainer, **objects}, tmp_path, n_saved=None, resume=True).attach(trainer)
        finding = FastaiLRFinder().attach(trainer, objects, num_iter=3)
        with pytest.warns(UserWarning, match="without loss diverging"), finding as trial:
            trial.run([1.0] * 5)
        trainer.run([2.0] * 2, max_epochs=epochs)
        return trainer.seen.count(1.0), trainer.seen.count(2.0), model.steps.item()

    first, second = run(1), run(2)
    assert (first[1:], second[1:]) == ((2, 2), (2, 4))
    assert first[0] == second[0] >= 3
    assert names_in(tmp_path) == ["checkpoint_2.pt", "checkpoint_4.pt"]


@pytest.mark.ranks(backends=["threads"])
def test_threads_are_told_that_their_dropout_does_not_repeat(ranks, tmp_path):
    def run():
        trainer = Engine(lambda engine, batch: None)
        Checkpoint({"trainer": trainer, "model": nn.Sequential(nn.Dropout())}, tmp_path, resume=True)
        trainer.run([0])

    ranks.run(run)
    with pytest.warns(UserWarning, match="share one random generator"):
        ranks.run(run)
