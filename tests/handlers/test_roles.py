"""Which engine is the trainer and which its evaluator, however they are nested and reused."""

import copy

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
        trainer, probe = idle(), Engine(lambda engine, batch: {"loss": 1.0})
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


@pytest.mark.parametrize("run", [evaluate, Engine.run], ids=["evaluate", "run"])
def test_a_trainer_of_one_epoch_may_run_its_evaluator_from_its_step(tmp_path, run):
    evaluator = idle()
    EarlyStopping(2, flat).attach(evaluator)
    Checkpoint({"model": torch.nn.Module()}, tmp_path, n_saved=None).attach(evaluator)
    trainer = Engine(lambda engine, batch: engine.state.iteration % 10 or run(evaluator, [0]))
    assert trainer.run(range(100)).iteration == 30
    assert names_in(tmp_path) == ["model_10.pt", "model_20.pt", "model_30.pt"]


@pytest.mark.parametrize("length", [{"max_epochs": 1}, {"max_iters": 100}])
@pytest.mark.parametrize("is_from_step", [False, True])
@pytest.mark.parametrize("has_evaluator", [False, True])
def test_short_trainers_in_a_sweep_are_stopped_and_the_sweep_is_not(length, is_from_step, has_evaluator):
    lengths = []

    def train():
        trainer, evaluator = idle(), idle()
        if has_evaluator:
            EarlyStopping(2, flat).attach(evaluator)
            trainer.add_event_handler(STEP(every=10), lambda: evaluator.run([0]))
        else:
            EarlyStopping(2, flat).attach(trainer, STEP(every=10))
        lengths.append(trainer.run(range(100), **length).iteration)

    sweep = Engine(lambda engine, batch: is_from_step and train())
    sweep.add_event_handler(STEP, lambda: is_from_step or train())
    sweep.run([0], max_epochs=2)
    assert lengths == [30, 30]


def test_an_evaluator_in_to_save_is_still_an_evaluator(tmp_path):
    trainer, evaluator = idle(), idle()
    Checkpoint({"evaluator": evaluator}, tmp_path).attach(evaluator)
    EarlyStopping(2, flat).attach(evaluator)
    validate(trainer, evaluator, "run")
    assert trainer.run([0], max_epochs=20).epoch == 3


def test_a_checkpoint_warns_where_its_step_is_in_doubt(tmp_path):
    (probe, model), trainer = counting_job(), idle()
    Checkpoint({"model": model}, tmp_path).attach(probe)
    trainer.add_event_handler(Events.COMPLETED, lambda: probe.run([0], max_epochs=3))
    with pytest.warns(UserWarning, match='put it in to_save as "trainer"'):
        trainer.run([0], max_epochs=2)


def test_an_evaluator_that_gives_a_loss_stays_one_after_the_training(tmp_path):
    trainer, evaluator = Engine(lambda engine, batch: 1.0), Engine(lambda engine, batch: {"loss": 9.0})
    evaluator.on(Events.EPOCH_COMPLETED)(lambda: evaluator.state.metrics.update(score=1))
    validate(trainer, evaluator, "run")
    for engine in (trainer, evaluator):
        TensorBoard(tmp_path).attach(engine)
    trainer.run([0], max_epochs=2)
    evaluator.run([0])
    assert steps(tmp_path) == {"train/loss": [1, 2], "validation/score": [1, 2], "evaluation/score": [2]}


def test_a_copy_of_an_evaluator_is_another_engine():
    trainer, original = idle(), Engine(lambda engine, batch: batch)
    evaluate(original, [1])
    Validation(twin := copy.deepcopy(original), [2]).attach(trainer)
    trainer.run([0])
    assert (original.state.output, twin.state.output) == (1, 2)
