"""Ranks whose handlers differ in what they decide by are told, and never stop or save apart."""

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import local, world
from instep.handlers import (
    Checkpoint,
    EarlyStopping,
    Every,
    Preemption,
    RankZero,
    TerminateOnNan,
    TimeLimit,
    Validation,
    evaluate,
)
from instep.metrics import Average

from checkpoints import counting_job, names_in
from helpers import error_of, exchanges_so_far, mine

STEP = Events.ITERATION_COMPLETED
two_ranks = pytest.mark.ranks(min_size=2, max_size=2)


def score(engine):
    return 1.0


def loaded(stopper, counter):
    stopper.load_state_dict({"counter": counter, "best_score": 2.0})
    return stopper


def saving(job, event=None, **options):
    Checkpoint(job.to_save, options.pop("to", job.folder), **options).attach(job, event=event)


DIFFERENCES = {
    "threshold=0.5": lambda job, rank: EarlyStopping(2, score, job, rank / 2).attach(job),
    "cumulative=True": lambda job, rank: EarlyStopping(2, score, job, 1, bool(rank)).attach(job),
    "counter=1": lambda job, rank: loaded(EarlyStopping(2, score, job), rank).attach(job),
    "counter=0) at iteration 3": lambda job, rank: EarlyStopping(2, score).attach(job, STEP(every=2 + rank)),
    "Nan at iteration 3": lambda job, rank: TerminateOnNan().attach(job, event=STEP(every=2 + rank)),
    "TimeLimit at iteration 3": lambda job, rank: TimeLimit().attach(job, event=STEP(every=2 + rank)),
    "exit_code=75": lambda job, rank: Preemption(exit_code=75 if rank else None).attach(job),
    "Every(seconds=120)": lambda job, rank: job.add_event_handler(STEP(Every(minutes=1 + rank)), score),
    "folder at iteration 3": lambda job, rank: saving(job, STEP(every=2 + rank)),
    "mode='min'": lambda job, rank: saving(job, score_function=score, mode=["max", "min"][rank]),
    "greater_or_equal=True": lambda job, rank: saving(job, score_function=score, greater_or_equal=rank),
    "save_on_rank=1": lambda job, rank: saving(job, save_on_rank=rank),
    "resume=True": lambda job, rank: saving(job, resume=bool(rank)),
    "in a folder": lambda job, rank: saving(job, to=print if rank else job.folder),
}


@two_ranks
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_difference_is_an_error_that_names_it(ranks, tmp_path, difference):
    def job():
        trainer, model = counting_job()
        trainer.to_save, trainer.folder = {"trainer": trainer, "model": model}, tmp_path
        DIFFERENCES[difference](trainer, world().rank)
        return error_of(trainer.run, range(6))

    for error in ranks.run(job):
        assert error.startswith("MismatchError")
        assert difference in error
    assert names_in(tmp_path) == []


@two_ranks
def test_a_check_at_each_step_of_an_evaluator_names_the_cure(ranks):
    def job():
        evaluator = Engine(lambda engine, batch: batch)
        TerminateOnNan().attach(evaluator)
        return error_of(evaluate, evaluator, range(2 - world().rank))

    assert "pass group=local()" in ranks.run(job)[0]


@two_ranks
def test_ranks_may_meet_at_an_epochs_end_after_different_numbers_of_steps(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        TerminateOnNan().attach(trainer, event=Events.EPOCH_COMPLETED)
        EarlyStopping(2, score).attach(trainer)
        Checkpoint({"model": model}, tmp_path).attach(trainer)
        return trainer.run(range(2 + world().rank), max_epochs=9).epoch

    assert ranks.run(job) == [3, 3]
    assert ranks.warnings == [[], []]


@two_ranks
@pytest.mark.filterwarnings("ignore:The ranks have different keys")
@pytest.mark.parametrize(
    ("owner", "resume", "warns"), [(0, False, False), (0, True, True), (1, False, True), (1, True, True)]
)
def test_an_object_that_is_not_saved_or_not_restored_gives_one_warning(ranks, tmp_path, owner, resume, warns):
    def job():
        trainer, model = counting_job()
        extra = {"ema": torch.nn.Linear(1, 1)} if world().rank == owner else {}
        Checkpoint({"trainer": trainer, "model": model, **extra}, tmp_path, resume=resume).attach(trainer)
        trainer.run(range(2), max_epochs=2)

    ranks.run(job)
    for texts in ranks.warnings:
        assert [f"rank {owner}: ['ema'], ['model']" in text for text in texts] == [True] * warns


@pytest.mark.ranks(min_size=2)
def test_last_checkpoint_is_the_writers_where_ranks_name_different_folders(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        checkpoint = Checkpoint({"model": model}, tmp_path / mine(["12.00.00"], "12.00.01"))
        checkpoint.attach(trainer)
        trainer.run(range(2))
        return checkpoint.last_checkpoint

    assert ranks.run(job) == [tmp_path / "12.00.00/model_2.pt"] * ranks.size


@two_ranks
def test_a_local_checkpoint_makes_no_rank_wait_at_the_start(ranks, tmp_path):
    def job():
        trainer, model = counting_job()
        trainer.add_event_handler(Events.EPOCH_COMPLETED, Checkpoint({"model": model}, tmp_path))
        if world().rank == 1:
            Checkpoint({"own": model}, tmp_path, group=local()).attach(trainer)
        trainer.run(range(2))

    ranks.run(job)
    assert names_in(tmp_path) == ["model_2.pt", "own_2.pt"]


@two_ranks
def test_the_checks_cost_a_sound_job_nothing_at_each_step(ranks, tmp_path):
    def exchanges(steps):
        (trainer, model), before = counting_job(), exchanges_so_far()
        Checkpoint({"trainer": trainer, "model": model}, tmp_path / str(steps), resume=True).attach(trainer)
        trainer.run(range(steps), max_epochs=2)
        return exchanges_so_far() - before

    assert ranks.run(lambda: exchanges(50) - exchanges(2)) == [0, 0]
    assert ranks.warnings == [[], []]


MEET_THE_OTHERS = {
    "Average": lambda engine, group: Average(group=group).attach(engine, "mean"),
    "Checkpoint": lambda engine, group: Checkpoint({"e": engine}, lambda *_: None, group=group).attach(
        engine
    ),
    "EarlyStopping": lambda engine, group: EarlyStopping(9, score, engine, group=group).attach(engine),
    "TerminateOnNan": lambda engine, group: TerminateOnNan(group=group).attach(engine),
    "TimeLimit": lambda engine, group: TimeLimit(group=group).attach(engine),
    "Validation": lambda engine, group: Validation(counting_job()[0], [], group=group).attach(engine),
}


@two_ranks
@pytest.mark.parametrize("name", MEET_THE_OTHERS)
def test_rank_zero_refuses_what_would_wait_for_the_others(ranks, name):
    def run(group):
        trainer = Engine(lambda engine, batch: batch)
        RankZero(MEET_THE_OTHERS[name]).attach(trainer, group)
        trainer.run([1.0, 2.0])
        world().barrier()

    for sound, error in ranks.run(lambda: (error_of(run, local()), error_of(run, None))):
        assert sound is None
        assert f"{name} communicates with the other ranks" in error
