import math

import ignite.handlers
import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import eval_loader, world
from instep.handlers import EarlyStopping, Validation
from instep.metrics import Accuracy

from helpers import error_of, mine

NAN = math.nan


def engines(scores):
    """A trainer, and an evaluator that it runs after each epoch and that yields these scores."""
    trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: None)

    @evaluator.on(Events.EPOCH_COMPLETED)
    def score():
        evaluator.state.metrics["score"] = scores[min(trainer.state.epoch, len(scores)) - 1]

    Validation(evaluator, [0]).attach(trainer)
    return trainer, evaluator


def last_epoch(scores, **options):
    trainer, evaluator = engines(scores)
    EarlyStopping(2, "score", trainer, **options).attach(evaluator)
    return trainer.run([0], max_epochs=9).epoch


@pytest.mark.ranks(min_size=2)
def test_ranks_with_different_scores_stop_together_on_the_mean(ranks):
    by_rank = [[0.5, 0.4, 0.3, 0.2, 0.1], [0.5, 0.7, 0.9, 0.9, 0.9]]
    mean = [0.5, 0.55, 0.6, 0.55, 0.5]
    with pytest.warns(UserWarning, match="different scores"):
        assert ranks.run(lambda: last_epoch(mine(by_rank, mean))) == [5] * ranks.size
    assert [len(caught) for caught in ranks.warnings] == [1] * ranks.size


@pytest.mark.parametrize(
    ("scores", "options", "epoch"),
    [
        ([0.9, NAN], {}, 3),
        ([NAN], {}, 2),
        ([NAN, 0.1, 0.2], {}, 5),
        ([0.5], {}, 3),
        ([-1.0, -1.01, -1.02, -1.03], {"threshold": 0.1, "threshold_mode": "rel"}, 3),
        ([math.inf, 3.0, 2.0], {"mode": "min", "threshold": 0.1, "threshold_mode": "rel"}, 5),
    ],
)
def test_stops_after_patience(ranks, scores, options, epoch):
    assert ranks.run(lambda: last_epoch(scores, **options)) == [epoch] * ranks.size


def test_accuracy_drives_it(ranks):
    right_by_epoch = [2, 4, 6, 5, 6, 7, 7]

    def job():
        trainer = Engine(lambda engine, batch: None)
        evaluator = Engine(lambda _, index: (index < right_by_epoch[trainer.state.epoch - 1], index >= 0))
        Accuracy().attach(evaluator, "accuracy")
        stopper = EarlyStopping(2, "accuracy")
        stopper.attach(evaluator)
        Validation(evaluator, eval_loader(torch.arange(7), 3)).attach(trainer)
        state = trainer.run([0], max_epochs=7)
        return state.epoch, stopper.best_score, state.stop_reason.handler

    assert ranks.run(job) == [(5, 6 / 7, "EarlyStopping")] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_a_score_that_fails_on_one_rank_is_an_error_on_all(ranks):
    errors = ranks.run(lambda: error_of(last_epoch, ["high" if world().rank == 1 else 0.5]))
    assert all("The score must be one number, got 'high'" in error for error in errors)
    assert "Rank 1 failed" in errors[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("threshold_mode", ["abs", "rel"])
def test_decides_as_ignite_does_on_positive_scores(mode, cumulative, threshold_mode):
    def run(kind, scores):
        trainer, evaluator = engines(scores)
        stopper = kind(
            3, lambda engine: engine.state.metrics["score"], trainer, 0.05, cumulative, threshold_mode, mode
        )
        evaluator.add_event_handler(Events.COMPLETED, stopper)
        return trainer.run([0], max_epochs=30).epoch, stopper.best_score, stopper.counter

    for seed in range(10):
        scores = (
            2 + 0.05 * torch.randn(30, generator=torch.Generator().manual_seed(seed)).cumsum(0)
        ).tolist()
        assert run(EarlyStopping, scores) == run(ignite.handlers.EarlyStopping, scores)


def test_on_the_trainer_it_sees_this_epochs_score_though_attached_first():
    trainer = Engine(lambda engine, batch: None)
    EarlyStopping(2, "score").attach(trainer)
    trainer.on(Events.EPOCH_COMPLETED)(
        lambda: trainer.state.metrics.update(score=min(trainer.state.epoch, 2))
    )
    assert trainer.run([0], max_epochs=9).epoch == 4


def test_set_trainer_names_the_engine_to_stop():
    trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: None)
    stopper = EarlyStopping(1, lambda engine: 0.5)
    stopper.attach(evaluator)
    with pytest.warns(UserWarning, match="set_trainer"):
        evaluator.run([0])
    stopper.set_trainer(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    assert trainer.run([0], max_epochs=9).epoch == 2


@pytest.mark.parametrize("version", [{"version": 1}, {}], ids=["ours", "ignite's"])
def test_a_loaded_state_survives_the_start_of_the_run(version):
    trainer, evaluator = engines([0.5])
    stopper = EarlyStopping(3, "score", trainer)
    stopper.attach(evaluator)
    stopper.load_state_dict({"counter": 2, "best_score": 0.9, "threshold_mode": "abs"} | version)
    assert trainer.run([0], max_epochs=9).epoch == 1
    assert stopper.state_dict() == {"version": 1, "counter": 3, "best_score": 0.9, "threshold_mode": "abs"}


def test_starts_afresh_with_the_trainer():
    trainer, evaluator = engines([0.5])
    EarlyStopping(2, "score").attach(evaluator)
    trainer.run([0], max_epochs=9)
    trainer.state.max_epochs = None
    assert trainer.run([0], max_epochs=9).epoch == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 0}, "patience must be at least 1, got 0"),
        ({"score_function": 3}, "score_function must be a metric's name"),
        ({"trainer": "trainer"}, "trainer must be an ignite Engine"),
        ({"threshold": -1}, "threshold must be at least 0, got -1"),
        ({"mode": "up"}, "mode must be one of 'max', 'min', got 'up'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EarlyStopping(**{"patience": 1, "score_function": "score"} | options)


def test_an_unknown_metric_lists_the_known_ones():
    trainer, evaluator = engines([0.5])
    EarlyStopping(1, "scroe").attach(evaluator)
    with pytest.raises(ValueError, match=r"no metric 'scroe'. It has \['score'\]"):
        trainer.run([0], max_epochs=2)


def test_older_argument_names_still_work():
    with pytest.deprecated_call(match="min_delta is now called threshold"):
        assert EarlyStopping(1, "score", min_delta=0.5).threshold == 0.5


@pytest.mark.parametrize("stopper_first", [False, True])
def test_a_score_from_before_the_first_epoch_counts_in_either_order(stopper_first):
    trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: None)
    steps = [
        lambda: Validation(evaluator, [0], event=Events.STARTED | Events.EPOCH_COMPLETED).attach(trainer),
        lambda: EarlyStopping(2, lambda engine: 0.5, trainer).attach(evaluator),
    ]
    for step in steps[:: -1 if stopper_first else 1]:
        step()
    assert trainer.run([0], max_epochs=9).epoch == 2


def test_an_evaluation_after_the_run_gives_it_no_stop_reason():
    trainer, evaluator = engines([0.5])
    EarlyStopping(2, "score").attach(evaluator)
    trainer.run([0], max_epochs=2)
    evaluator.run([0])
    assert trainer.state.stop_reason is None
