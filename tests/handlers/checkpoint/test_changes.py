"""What the run changed comes back, and what the script has changed since wins or is reported."""

from contextlib import suppress

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers import PiecewiseLinear
from torch import nn
from torch.optim import lr_scheduler

from instep.distributed import parallelize, train_loader, world
from instep.handlers import Checkpoint, EarlyStopping, Validation

from checkpoints import preempt, seeded, weights_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEP, EPOCH = Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED
SCHEDULERS = {
    "none": lambda optimizer: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, (epoch + 1) / 4)),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
}


class Job:
    """Four epochs of two steps. The body of the model starts frozen."""

    def __init__(
        self, folder, groups=lambda body, head: [body + head], scheduler="none", lr=0.125, **options
    ):
        self.bare = seeded(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))).to(world().device)
        self.body, self.head = self.bare[0].requires_grad_(False), self.bare[1]
        parameters = groups(list(self.body.parameters()), list(self.head.parameters()))
        self.optimizer = torch.optim.Adam([{"params": each} for each in parameters], lr=lr, **options)
        self.model, _ = parallelize(self.bare, self.optimizer, reproducible=world().size > 2)
        self.trainer, self.scheduler = Engine(self.step), SCHEDULERS[scheduler](self.optimizer)
        self.to_save = {"trainer": self.trainer, "model": self.model, "optimizer": self.optimizer}
        if self.scheduler is not None:
            self.to_save["scheduler"] = self.scheduler
            self.trainer.add_event_handler(EPOCH, lambda: self.scheduler.step())
        Checkpoint(self.to_save, folder, resume=True).attach(self.trainer)

    def step(self, engine, batch):
        self.optimizer.zero_grad()
        self.model(batch).square().mean().backward()
        self.optimizer.step()

    def on(self, event, change):
        self.trainer.add_event_handler(event, lambda: change(self))
        return self

    def run(self, stop_at=None):
        data = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
        with self.trainer.add_event_handler(STEP(once=stop_at or 99), self.trainer.terminate):
            self.trainer.run(train_loader(data, 6), max_epochs=4)
        return weights_of(self.model), self.rates()

    def rates(self):
        return [group["lr"] for group in self.optimizer.param_groups]


def head_only(body, head):
    return [head]


def unfreeze(job):
    job.body.requires_grad_(True)


def add_group(job):
    unfreeze(job)
    job.optimizer.add_param_group({"params": job.body.parameters(), "lr": 0.25, "initial_lr": 0.25})
    if job.scheduler is not None:
        job.scheduler.base_lrs.append(0.25)
    if hasattr(job.scheduler, "lr_lambdas"):
        job.scheduler.lr_lambdas.append(job.scheduler.lr_lambdas[0])


def extend_group(job):
    unfreeze(job)
    job.optimizer.param_groups[0]["params"] += job.body.parameters()


def drop_group(job):
    for parameter in job.optimizer.param_groups.pop(0)["params"]:
        del job.optimizer.state[parameter]


def new_optimizer(job):
    unfreeze(job)
    job.optimizer = job.to_save["optimizer"] = torch.optim.Adam(job.bare.parameters(), lr=0.25)
    job.scheduler = job.to_save["scheduler"] = lr_scheduler.StepLR(job.optimizer, 1, 0.75)


def unfreezing(folder):
    return Job(folder).on(Events.EPOCH_STARTED(once=2), unfreeze)


def adding(folder, scheduler="step", event=Events.EPOCH_STARTED(once=2)):  # noqa: B008
    return Job(folder, head_only, scheduler).on(event, add_group)


def whole_and_parts(build, folder, stops=range(1, 9)):
    for stop in stops:
        build(folder / "parts").run(stop)
    return build(folder / "whole").run(), build(folder / "parts").run()


@pytest.mark.parametrize("build", [unfreezing, adding])
def test_a_layer_that_the_run_began_to_train_still_trains(ranks, tmp_path, build):
    for whole, parts in ranks.run(whole_and_parts, build, tmp_path, (3, 5)):
        assert parts == whole


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("event", [Events.STARTED, Events.EPOCH_STARTED(once=2), EPOCH(once=1), STEP(once=3)])
def test_a_group_that_was_added_at_any_event(tmp_path, scheduler, event):
    whole, parts = whole_and_parts(lambda folder: adding(folder, scheduler, event), tmp_path)
    assert parts == whole
    assert len(whole[1]) == 2


@pytest.mark.parametrize(
    "build",
    [
        lambda folder: unfreezing(folder).on(EPOCH(once=2), lambda job: job.head.requires_grad_(False)),
        lambda folder: unfreezing(folder).on(Events.STARTED, lambda job: job.body.requires_grad_(False)),
        lambda folder: Job(folder, head_only).on(Events.EPOCH_STARTED(once=2), extend_group),
        lambda folder: adding(folder, "none").on(EPOCH(once=3), drop_group),
    ],
    ids=["frozen later", "frozen at the start", "a longer group", "a group removed"],
)
def test_other_changes_by_the_run(tmp_path, build):
    whole, parts = whole_and_parts(build, tmp_path)
    assert parts == whole


@pytest.mark.slow
@pytest.mark.parametrize("groups", [head_only, lambda body, head: [body, head]])
@pytest.mark.parametrize("event", [Events.STARTED, Events.EPOCH_STARTED(once=2), EPOCH(once=1), STEP(once=3)])
def test_an_optimizer_and_a_scheduler_that_the_run_replaced(tmp_path, groups, event):
    whole, parts = whole_and_parts(
        lambda folder: Job(folder, groups, "step").on(event, new_optimizer), tmp_path
    )
    assert parts == whole


@pytest.mark.parametrize("build", [unfreezing, adding])
def test_what_an_earlier_run_left_in_the_objects_is_not_taken_for_the_scripts(tmp_path, build):
    job = build(tmp_path / "parts")
    with job.trainer.add_event_handler(STEP(once=4), lambda: 1 / 0), suppress(ZeroDivisionError):
        job.run()
    # ignite's next run after an exception does nothing.
    job.run()
    job.run(5)
    assert job.trainer.state.iteration == 5
    assert build(tmp_path / "parts").run() == build(tmp_path / "whole").run()


def normalizing(folder, stop_at=99, epochs=3, trains_first=True, event=Events.EPOCH_STARTED(once=2)):  # noqa: B008
    """Returns how many batches BatchNorm has learnt from. Its mode is turned at ``event``."""
    model = nn.Sequential(nn.BatchNorm1d(1).train(trains_first))
    trainer = Engine(lambda engine, batch: model(torch.tensor([[0.0], [1.0]])))
    trainer.add_event_handler(event, lambda: model[0].train(not trains_first))
    trainer.add_event_handler(Events.COMPLETED, lambda: model.eval() if epochs == 1 else None)
    Checkpoint({"trainer": trainer, "model": model}, folder, resume=True)
    preempt(trainer, STEP(once=stop_at))
    trainer.run([0, 1], max_epochs=epochs)
    return model[0].num_batches_tracked.item()


@pytest.mark.parametrize(("trains_first", "expected"), [(True, 2), (False, 4)])
@pytest.mark.parametrize("stop_at", [1, 3, 5])
def test_a_layer_that_the_run_froze_with_eval_or_thawed_with_train(tmp_path, trains_first, expected, stop_at):
    normalizing(tmp_path, stop_at, trains_first=trains_first)
    assert normalizing(tmp_path, trains_first=trains_first) == expected


def test_the_mode_that_a_last_validation_left_does_not_come_back(tmp_path):
    assert [normalizing(tmp_path, epochs=epochs, event=STEP(once=99)) for epochs in (1, 2)] == [2, 4]


def test_what_the_script_freezes_or_unfreezes_wins(tmp_path):
    before, _ = Job(tmp_path).run(3)
    job = Job(tmp_path)
    job.body.requires_grad_(True)
    job.head.requires_grad_(False)
    after, _ = job.run()
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True, True]
    assert job.head.weight.grad is None


@pytest.mark.parametrize("scheduler", ["none", "step", "warm-up"])
def test_a_group_that_the_script_adds_starts_afresh_beside_the_saved_one(tmp_path, scheduler):
    _, (rate,) = Job(tmp_path, head_only, scheduler).run(5)
    job = Job(tmp_path, lambda body, head: [body, head], scheduler)
    fresh = job.rates()[0]
    unfreeze(job)
    assert job.run(6)[1] == [fresh, rate]
    assert [job.optimizer.state[layer.bias]["step"] for layer in job.bare] == [1, 6]
    assert len(job.run()[1]) == 2


def test_parameters_that_the_script_leaves_out_of_the_optimizer(tmp_path):
    for folder in ("frozen", "trainable"):
        Job(tmp_path / folder).run(3)
    assert Job(tmp_path / "frozen", head_only).run() == Job(tmp_path / "whole").run()
    with pytest.warns(UserWarning, match=r"trained 2 tensors that this one lacks.*\['model'\]\.1\.weight"):
        Job(tmp_path / "trainable", lambda body, head: [body]).run()


def test_a_layer_that_the_run_unfroze_and_the_script_leaves_out_is_reported(tmp_path):
    unfreezing(tmp_path).run(5)
    with pytest.warns(UserWarning, match=r"trained 2 tensors that this one lacks.*\['model'\]\.0\.weight"):
        Job(tmp_path, head_only).run()


def test_an_added_parameter_that_is_in_no_model_is_an_error_with_a_cure(tmp_path):
    def add(job):
        job.optimizer.add_param_group({"params": nn.Parameter(torch.zeros(1))})

    Job(tmp_path).on(EPOCH(once=1), add).run(5)
    with pytest.raises(ValueError, match=r"parameter group 1 of 1 tensors.*before trainer\.run"):
        Job(tmp_path).run()
    cured = Job(tmp_path)
    add(cured)
    assert cured.run()[1] == [0.125, 0.125]


def test_a_function_that_the_run_gave_to_a_scheduler_is_reported(tmp_path):
    def own_function(job):
        job.scheduler.lr_lambdas[1:] = [lambda epoch: 0.5]

    def build(folder):
        return adding(tmp_path / folder, "warm-up").on(Events.EPOCH_STARTED(once=2), own_function)

    for folder in ("told", "cured"):
        build(folder).run(5)
    with pytest.warns(UserWarning, match=r"added a function to to_save\['scheduler'\]\.lr_lambdas"):
        build("told").run()
    assert build("cured").on(Events.STARTED, own_function).run() == build("whole").run()


def test_a_changed_rate_is_reported_at_each_resume_until_it_is_changed_back(ranks, tmp_path):
    def rates(lr, stop_at):
        return Job(tmp_path, lr=lr).run(stop_at)[1]

    ranks.run(rates, 0.5, 1)
    for stop_at in (2, 3):
        with pytest.warns(UserWarning, match=r"\['lr'\] is 0\.01 in the script.*started with 0\.5.*RESUMED"):
            assert ranks.run(rates, 0.01, stop_at) == [[0.5]] * ranks.size
    assert ranks.run(rates, 0.5, 4) == [[0.5]] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (
            {"lr": 0.25},
            r"\['lr'\] is 0\.25 in the script, .* started with 0\.125, and its 0\.0625 is used\. To",
        ),
        (
            {"weight_decay": 0.5},
            r"\['weight_decay'\] is 0\.5 in the script, but the saved run started with 0,",
        ),
        ({"betas": (0.9, 0.95)}, r"\['betas'\]\[1\] is 0\.95"),
    ],
)
def test_any_changed_hyperparameter_is_reported(tmp_path, change, text):
    Job(tmp_path, scheduler="step").run(3)
    with pytest.warns(UserWarning, match=text):
        Job(tmp_path, scheduler="step", **change).run()


def test_a_changed_schedule_is_reported(tmp_path):
    Job(tmp_path, scheduler="cosine").run(3)
    job = Job(tmp_path, scheduler="cosine")
    job.scheduler.T_max = 8
    with pytest.warns(UserWarning, match=r"\['scheduler'\].*\['T_max'\] is 8 in the script"):
        job.run()


def test_ignites_scheduler_gives_no_warning(tmp_path):
    def build(folder):
        job = Job(folder)
        job.to_save["scheduler"] = scheduler = PiecewiseLinear(job.optimizer, "lr", [(0, 0.5), (8, 0.0)])
        job.trainer.add_event_handler(Events.ITERATION_STARTED, scheduler)
        return job

    whole, parts = whole_and_parts(build, tmp_path)
    assert parts == whole


@pytest.mark.parametrize("stop", [STEP(once=3), STEP(once=4), EPOCH(once=2)])
def test_what_a_handler_of_resumed_changes_stays(ranks, tmp_path, stop):
    def set_rate(job):
        job.resumed_at.append(job.trainer.state.iteration)
        job.optimizer.param_groups[0]["lr"] = 0.01

    def run(lr, is_first):
        job = Job(tmp_path, lr=lr).on(Checkpoint.RESUMED, set_rate)
        job.resumed_at = []
        if is_first:
            preempt(job.trainer, stop)
        return job.run()[1], job.resumed_at, job.trainer.state.iteration

    for first, second, third in ranks.run(lambda: [run(0.5, True), run(0.01, False), run(0.01, False)]):
        assert (first[:2], second, third) == (([0.5], []), ([0.01], [first[2]], 8), ([0.01], [8], 8))


def validation(trainer, evaluator, stopper, to_save):
    stopper.attach(evaluator)
    Validation(evaluator, [0]).attach(trainer)


def in_to_save(trainer, evaluator, stopper, to_save):
    validation(trainer, evaluator, stopper, to_save)
    to_save["stopper"] = stopper


def on_the_trainer(trainer, evaluator, stopper, to_save):
    stopper.attach(trainer)


def by_hand(trainer, evaluator, stopper, to_save):
    stopper.attach(evaluator)
    trainer.add_event_handler(EPOCH, lambda: evaluator.run([0]))


def by_hand_with_a_trainer(trainer, evaluator, stopper, to_save):
    by_hand(trainer, evaluator, stopper, to_save)
    stopper.set_trainer(trainer)


def flat_scores(folder, set_up, patience, stop_at=99, **options):
    """Returns the epochs that it ran."""
    epochs, evaluator = [], Engine(lambda engine, batch: None)
    trainer = Engine(lambda engine, batch: epochs.append(engine.state.epoch))
    to_save = {"trainer": trainer}
    if patience:
        set_up(trainer, evaluator, EarlyStopping(patience, lambda engine: 0.5, **options), to_save)
    Checkpoint(to_save, folder, resume=True).attach(trainer)
    preempt(trainer, EPOCH(once=stop_at))
    trainer.run([0], max_epochs=9)
    return epochs


@pytest.mark.slow
@pytest.mark.parametrize("set_up", [validation, in_to_save, on_the_trainer, by_hand, by_hand_with_a_trainer])
def test_an_early_stop_stands_until_the_script_has_more_patience(ranks, tmp_path, set_up):
    def job():
        first = flat_scores(tmp_path, set_up, 2, stop_at=2)
        return [first, *(flat_scores(tmp_path, set_up, patience) for patience in (2, 2, 1, 5, 5))]

    assert ranks.run(job) == [[[1, 2], [3], [], [], [4, 5, 6], []]] * ranks.size


def test_without_its_early_stopping_the_run_goes_on(tmp_path):
    assert [flat_scores(tmp_path, validation, patience) for patience in (6, None)] == [[*range(1, 8)], [8, 9]]


def test_early_stopping_in_the_other_direction_starts_afresh(tmp_path):
    flat_scores(tmp_path, validation, 2)
    with pytest.warns(UserWarning, match="starts afresh, since its mode is now 'min'"):
        assert flat_scores(tmp_path, validation, 2, mode="min") == [4, 5, 6]


def test_early_stopping_that_cannot_be_found_is_reported(tmp_path):
    def out_of_sight(trainer, evaluator, stopper, to_save):
        stopper.attach(evaluator)
        evaluators = iter([evaluator] * 9)
        trainer.add_event_handler(EPOCH, lambda: next(evaluators).run([0]))

    flat_scores(tmp_path, out_of_sight, 2)
    with pytest.warns(UserWarning, match="cannot find now.*Pass trainer="):
        assert flat_scores(tmp_path, out_of_sight, 5) == []
