"""Which engine is the trainer and which its evaluator, however they are nested and reused."""

import pytest
import torch
from ignite.engine import Engine, Events
from torch.utils.data import DataLoader, DistributedSampler

from instep.distributed import world
from instep.handlers import Checkpoint, EarlyStopping, TensorBoard, Validation, evaluate
from instep.metrics import Accuracy

from checkpoints import counting_job, names_in
from event_files import steps

STEP = Events.ITERATION_COMPLETED
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def idle():
    return Engine(lambda engine, batch: None)


def flat(engine):
    return 0.5


def validate(trainer, evaluator, how):
    if how == "Validation":
        Validation(evaluator, [world().rank]).attach(trainer)
    else:
        run = evaluate if how == "evaluate" else Engine.run
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: run(evaluator, [world().rank]))


@pytest.mark.parametrize("how", ["Validation", "evaluate", "run"])
def test_one_evaluator_serves_two_trainers_in_turn(ranks, how):
    def job():
        evaluator, trainers = idle(), [idle(), idle()]
        EarlyStopping(2, flat).attach(evaluator)
        for trainer in trainers:
            validate(trainer, evaluator, how)
        return [trainer.run([0], max_epochs=20).epoch for trainer in trainers]

    assert ranks.run(job) == [[3, 3]] * ranks.size


def test_a_resumed_trainer_leaves_no_scores_to_the_next(tmp_path):
    def run_both(epochs_of_second):
        evaluator, epochs = idle(), []
        EarlyStopping(2, flat).attach(evaluator)
        for name, max_epochs in (("first", 20), ("second", epochs_of_second)):
            Validation(evaluator, [0]).attach(trainer := idle())
            Checkpoint({"trainer": trainer}, tmp_path / name, resume=True)
            epochs += [trainer.run([0], max_epochs=max_epochs).epoch] if max_epochs else []
        return epochs

    assert (run_both(0), run_both(20)) == ([3], [3, 3])


def test_a_named_trainer_that_has_finished_is_warned_of():
    evaluator, first, second = idle(), idle(), idle()
    EarlyStopping(2, flat, first).attach(evaluator)
    for trainer in (first, second):
        Validation(evaluator, [0]).attach(trainer)
    first.run([0], max_epochs=20)
    with pytest.warns(UserWarning, match="Call set_trainer with that one"):
        second.run([0], max_epochs=2)


@pytest.mark.parametrize("inside", ["a loop", "a step", "a step of several epochs", "a handler"])
@pytest.mark.parametrize("is_validated", [False, True])
def test_a_trainer_inside_another_engine_runs_as_from_a_loop(ranks, tmp_path, inside, is_validated):
    def job():
        (trainer, model), scored = counting_job(), idle()
        if is_validated:
            Validation(scored, [0]).attach(trainer)
        EarlyStopping(2, flat).attach(scored if is_validated else trainer)
        Checkpoint({"model": model}, tmp_path, n_saved=None).attach(scored if is_validated else trainer)

        def train():
            if not trainer.seen:
                trainer.run(range(2), max_epochs=20)

        outer = Engine(lambda engine, batch: "step" in inside and train())
        if inside == "a handler":
            outer.add_event_handler(STEP, train)
        train() if inside == "a loop" else outer.run([0], max_epochs=2 if "epochs" in inside else 1)
        return trainer.state.epoch, outer.should_terminate

    assert ranks.run(job) == [(3, False)] * ranks.size
    assert names_in(tmp_path) == ["model_2.pt", "model_4.pt", "model_6.pt"]


@pytest.mark.parametrize("length", [{"max_epochs": 1}, {"max_iters": 100}])
@pytest.mark.parametrize("attach", [EarlyStopping.attach, lambda s, e, event: e.add_event_handler(event, s)])
def test_a_trainer_of_one_epoch_is_stopped_at_a_step(ranks, length, attach):
    def job():
        attach(EarlyStopping(2, flat), trainer := idle(), STEP(every=10))
        return trainer.run(range(100), **length).iteration

    assert ranks.run(job) == [30] * ranks.size


@pytest.mark.parametrize("options", [{}, {"max_iters": 1}])
def test_an_evaluator_that_a_trainers_step_or_handler_runs_stops_that_trainer(options):
    evaluator = idle()
    EarlyStopping(2, flat).attach(evaluator)
    from_step, from_handler = Engine(lambda engine, batch: evaluator.run([0, 1], **options)), idle()
    from_handler.add_event_handler(STEP, lambda: evaluator.run([0, 1], **options))
    assert [trainer.run([0], max_epochs=9).epoch for trainer in (from_step, from_handler)] == [3, 3]


def test_several_epochs_inside_a_trainers_handler_are_in_doubt_unless_stated():
    def train_with_probe(is_stated):
        trainer, probe = idle(), idle()
        EarlyStopping(2, flat, probe if is_stated else None).attach(probe)
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: probe.run([0], max_epochs=9))
        return trainer.run([0], max_epochs=5).epoch, probe.state.epoch

    assert train_with_probe(is_stated=True) == (5, 3)
    with pytest.warns(UserWarning, match="Pass trainer= to say which to stop"):
        train_with_probe(is_stated=False)


def logged_training(folder):
    trainer = Engine(lambda engine, batch: 1.0)
    TensorBoard(folder).attach(trainer)
    trainer.run(range(2), max_epochs=2)


@pytest.mark.parametrize("output", [{"loss": 9.0}, 9.0])
def test_an_evaluation_that_gives_a_loss_leaves_the_training_curves(ranks, tmp_path, output):
    def job():
        logged_training(tmp_path)
        evaluator = Engine(lambda engine, batch: output)
        evaluator.on(Events.EPOCH_COMPLETED)(lambda: evaluator.state.metrics.update(score=1))
        TensorBoard(tmp_path, output_transform=str).attach(evaluator)
        evaluate(evaluator, range(world().rank + 1))

    ranks.run(job)
    assert steps(tmp_path) == {"train/loss": [1, 2, 3, 4], "evaluation/score": [4]}


def test_hiding_curves_on_a_guess_is_warned_of(tmp_path):
    def run_one_epoch(folder):
        TensorBoard(folder).attach(engine := Engine(lambda engine, batch: {"loss": 9.0}))
        engine.run(range(3))

    run_one_epoch(tmp_path / "new")
    logged_training(tmp_path)
    with pytest.warns(UserWarning, match=r"hides the earlier steps.*evaluate\(\)") as caught:
        run_one_epoch(tmp_path)
    assert len(caught) == 1


def test_an_evaluator_has_its_parent_only_until_the_training_is_over(tmp_path):
    trainer, evaluator = idle(), idle()
    evaluator.on(Events.EPOCH_COMPLETED)(lambda: evaluator.state.metrics.update(score=1))
    Validation(evaluator, [0]).attach(trainer)
    TensorBoard(tmp_path).attach(evaluator)
    evaluate(evaluator, [0])
    trainer.run(range(2), max_epochs=2)
    evaluate(evaluator, [0])
    assert steps(tmp_path) == {"validation/score": [0, 2, 4], "evaluation/score": [4]}


def test_a_stated_trainer_of_one_epoch_may_pad_its_data(tmp_path):
    data = [(1, 1)] * 3
    trainer = Engine(lambda engine, batch: batch)
    Accuracy().attach(trainer, "accuracy")
    Checkpoint({"trainer": trainer}, tmp_path).attach(trainer)
    loader = DataLoader(
        data, sampler=DistributedSampler(data, 2, 0), collate_fn=lambda rows: torch.tensor(rows).T.unbind()
    )
    assert trainer.run(loader).metrics == {"accuracy": 1}
