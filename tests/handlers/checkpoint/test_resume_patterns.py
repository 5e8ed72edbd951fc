"""Resuming jobs that use the Engine in less common ways."""

import math
from contextlib import suppress

import torch
from ignite.engine import Engine, EventEnum, Events
from torch import nn

from instep.distributed import train_loader, world
from instep.handlers import Checkpoint, EarlyStopping, TerminateOnNan, Validation

from checkpoints import counting_job, names_in, preempt, steps_in


def validated(trainer, event=Events.EPOCH_COMPLETED):
    evaluator = Engine(lambda engine, batch: None)
    Validation(evaluator, [0], event=event).attach(trainer)
    return evaluator


def preempt_at(trainer, step):
    if step:
        preempt(trainer, Events.ITERATION_COMPLETED(once=step))


def test_a_finished_run_still_knows_its_best_file(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        best = Checkpoint({"model": model}, tmp_path, "best", lambda engine: 0.5)
        best.attach(validated(trainer))
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        trainer.run(range(3), max_epochs=2)
        return len(trainer.seen), best.last_checkpoint.name

    assert ranks.run(job) == [(6, "best_model_0.5000.pt")] * ranks.size
    assert ranks.run(job) == [(0, "best_model_0.5000.pt")] * ranks.size


def test_a_validation_at_the_start_of_a_resumed_run_does_not_count(tmp_path):
    def run(stop_at):
        trainer, _ = counting_job()
        scores = [0.1, 0.5, 0.4, 0.6, 0.7, 0.8, 0.9]
        stopper = EarlyStopping(2, lambda engine: scores[trainer.state.iteration // 3])
        stopper.attach(validated(trainer, Events.STARTED | Events.EPOCH_COMPLETED))
        Checkpoint({"trainer": trainer, "stopper": stopper}, tmp_path, resume=True).attach(trainer)
        preempt_at(trainer, stop_at)
        return trainer.run(range(3), max_epochs=6).iteration

    assert [run(7), run(None)] == [7, 18]


def test_a_trainer_that_is_loaded_by_hand_gets_its_epochs_batches(tmp_path):
    def run(epochs):
        trainer, _ = counting_job()
        trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"trainer": trainer}, tmp_path))
        for path in tmp_path.iterdir():
            Checkpoint.load_objects({"trainer": trainer}, path)
        trainer.run(train_loader(torch.arange(6), 3), max_epochs=epochs)
        return trainer.seen

    loader = train_loader(torch.arange(6), 3)
    assert run(1) + run(2) == [batch.tolist() for _ in range(2) for batch in loader]


def test_user_keys_outlast_the_handlers_that_initialise_them(tmp_path):
    def step(engine, batch):
        engine.state.in_run += 1
        engine.state.in_epoch += 1

    def run(stop_at):
        trainer = Engine(step)
        trainer.state_dict_user_keys.extend(["in_run", "in_epoch"])
        trainer.add_event_handler(Events.STARTED, lambda: setattr(trainer.state, "in_run", 0))
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(trainer.state, "in_epoch", 0))
        Checkpoint({"trainer": trainer}, tmp_path, resume=True).attach(trainer)
        preempt_at(trainer, stop_at)
        state = trainer.run(range(4), max_epochs=2)
        return state.in_run, state.in_epoch

    assert [run(6), run(None)] == [(6, 2), (8, 4)]


def test_a_validation_at_the_step_that_diverges_saves_nothing(tmp_path):
    trainer, model = counting_job()
    TerminateOnNan().attach(trainer)
    evaluator = validated(trainer, Events.ITERATION_COMPLETED)
    Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(evaluator)
    trainer.run([1.0, 1.0, math.inf, 1.0])
    assert [steps_in(tmp_path / name) for name in names_in(tmp_path)] == [2]


def test_a_validation_on_a_custom_event_is_saved_after_the_scheduler(tmp_path):
    class Custom(EventEnum):
        VALIDATE = "validate"

    def run(crash_at):
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        trainer = Engine(lambda engine, batch: optimizer.step() or 1 / (engine.state.iteration - crash_at))
        trainer.register_events(*Custom)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.fire_event(Custom.VALIDATE))
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
        objects = {"trainer": trainer, "optimizer": optimizer, "scheduler": scheduler}
        Checkpoint(objects, tmp_path, resume=True).attach(validated(trainer, Custom.VALIDATE))
        with suppress(ZeroDivisionError):
            trainer.run(range(2), max_epochs=3)
        return optimizer.param_groups[0]["lr"]

    assert [run(3), run(0)] == [0.5, 0.125]


def test_a_cache_that_has_grown_differently_on_each_rank(ranks, tmp_path):
    def job(epochs):
        model = nn.Linear(1, 1)
        model.register_buffer("cache", torch.zeros(1), persistent=False)
        trainer = Engine(lambda engine, batch: setattr(model, "cache", torch.zeros(4 + world().rank)))
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True).attach(trainer)
        return trainer.run([0], max_epochs=epochs).iteration

    assert [ranks.run(job, 1), ranks.run(job, 2)] == [[1] * ranks.size, [2] * ranks.size]


def test_a_loader_from_set_data_goes_on_in_mid_epoch(tmp_path):
    def run(folder, stop_at):
        trainer, _ = counting_job()
        later = train_loader(torch.arange(10, 16), 3)
        trainer.add_event_handler(Events.EPOCH_STARTED(after=1), lambda: trainer.set_data(later))
        Checkpoint({"trainer": trainer}, tmp_path / folder, resume=True).attach(trainer)
        preempt_at(trainer, stop_at)
        trainer.run(train_loader(torch.arange(6), 3), max_epochs=3)
        return trainer.seen

    assert run("stopped", 3) + run("stopped", None) == run("undisturbed", None)
