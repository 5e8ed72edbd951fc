"""What the watchdog is told of saves and resumes: that they may take long, and their names."""

import threading
from unittest import mock

import pytest
import torch
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import IterableDataset

from instep.distributed import parallelize, train_loader, world
from instep.distributed.discovery import channel_of
from instep.distributed.exchange.long_work import long_work_of
from instep.handlers import Checkpoint, evaluate
from instep.handlers.checkpoint.stores import zip_format

from checkpoints import counting_job, preempt
from helpers import on_device


def doing():
    return long_work_of(threading.get_ident())


class Witness:
    def __init__(self):
        self.saved, self.loaded = set(), set()

    def state_dict(self):
        self.saved.add(doing())
        return {"rank": world().rank}

    def load_state_dict(self, state):
        self.loaded.add(doing())


def test_saves_and_resumes_are_long_work_and_the_users_handlers_are_not(ranks, tmp_path):
    def job():
        witness, in_handlers = Witness(), set()
        for epochs in (1, 2):
            trainer, _ = counting_job()
            checkpoint = Checkpoint({"trainer": trainer, "witness": witness}, tmp_path, resume=True)
            for event in (Events.ITERATION_COMPLETED, Checkpoint.SAVED_CHECKPOINT, Checkpoint.RESUMED):
                trainer.add_event_handler(event, lambda: in_handlers.add(doing()))
            trainer.run([0], max_epochs=epochs)
        Checkpoint.load_objects({"witness": (by_hand := Witness())}, checkpoint.last_checkpoint)
        return "saving a checkpoint" in witness.saved, witness.loaded, by_hand.loaded, in_handlers

    assert ranks.run(job) == [(True, {"resuming"}, {"loading a checkpoint"}, {None})] * ranks.size


def test_verifying_the_files_of_an_earlier_run_is_long_work(tmp_path):
    seen = []
    with mock.patch.object(zip_format, "verify", lambda folder, name: seen.append(doing())):
        for score in (1, 2):
            trainer, model = counting_job()
            Checkpoint({"model": model}, tmp_path, score_function=lambda engine, s=score: s).attach(trainer)
            trainer.run([0])
    assert seen == ["looking through its checkpoints"]


class Stream(IterableDataset):
    def __init__(self):
        self.read = {}

    def __iter__(self):
        for index in range(8):
            self.read[index] = doing()
            yield index


@pytest.mark.parametrize("load", [lambda stream: train_loader(stream, 1), lambda stream: stream])
def test_skipping_through_a_stream_is_long_work(tmp_path, load):
    for stops in (True, False):
        (trainer, _), stream = counting_job(), Stream()
        Checkpoint({"trainer": trainer}, tmp_path, resume=True)
        if stops:
            preempt(trainer, Events.ITERATION_COMPLETED(once=4))
        trainer.run(load(stream))
        assert [stream.read[index] for index in (0, 3)] == [None if stops else "resuming"] * 2
    assert stream.read[7] is None


@pytest.mark.ranks(min_size=2)
def test_exchanges_are_named_as_the_user_knows_them(ranks, tmp_path):
    def job():
        channel = channel_of(None)
        with mock.patch.object(channel, "merge", wraps=channel.merge) as merge:
            for epochs in (1, 2):
                bare = nn.BatchNorm1d(1)
                model, _ = parallelize(bare, torch.optim.SGD(bare.parameters(), lr=1 + world().rank))
                bare.running_mean.copy_(on_device([world().rank]))
                evaluate(Engine(lambda engine, batch: None), [0], model=model)
                trainer, _ = counting_job()
                Checkpoint({"trainer": trainer, "witness": Witness()}, tmp_path, resume=True)
                trainer.run([0], max_epochs=epochs)
        return {call.args[0].partition("(")[0] for call in merge.call_args_list}

    assert ranks.run(job) == [{"parallelize", "the start of evaluate", "Checkpoint"}] * ranks.size
