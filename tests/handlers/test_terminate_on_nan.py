import logging
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import local, world
from instep.handlers import StopReason, TerminateOnNan, TimeLimit

from helpers import error_of, mine, on_device

NAN, INF = math.nan, math.inf


def run(outputs, handler):
    trainer = Engine(lambda engine, output: output)
    handler.attach(trainer)
    return trainer.run(outputs)


@pytest.mark.ranks(min_size=2)
def test_a_nan_on_one_rank_stops_all_at_that_step(ranks):
    def job():
        losses = mine([[1, 0.9, 0.8], [1, NAN, 0.8]], [3, 2, 1])
        state = run(list(on_device(losses, torch.float32)), TerminateOnNan())
        return state.iteration, state.stop_reason

    reason = StopReason("TerminateOnNan", "output has a NaN on rank 1", (1,))
    assert ranks.run(job) == [(2, reason)] * ranks.size


@pytest.mark.ranks(min_size=3)
def test_each_ranks_finding_is_told(ranks):
    reasons = ranks.run(lambda: run([mine([NAN, 0.0, -INF], 0.0)], TerminateOnNan()).stop_reason)
    message = "output has a NaN on rank 0; output has an infinity on rank 2"
    assert reasons == [StopReason("TerminateOnNan", message, (0, 2))] * ranks.size


def test_finite_outputs_run_to_the_end(ranks):
    def job():
        state = run([on_device(1.0 + world().rank)] * 4, TerminateOnNan())
        return state.iteration, state.stop_reason

    assert ranks.run(job) == [(4, None)] * ranks.size


@pytest.mark.ranks(min_size=2)
def test_a_local_handler_minds_its_own_rank(ranks):
    steps = ranks.run(lambda: run(mine([[NAN, 1]], [1, 1]), TerminateOnNan(group=local())).iteration)
    assert steps == [1] + [2] * (ranks.size - 1)


@pytest.mark.ranks(min_size=2)
def test_a_failing_transform_is_an_error_on_all_ranks(ranks):
    def job():
        output = mine([{"loss": 1.0}, {}], {"loss": 1.0})
        return error_of(run, [output], TerminateOnNan(lambda output: output["loss"]))

    errors = ranks.run(job)
    assert errors.pop(1) == "KeyError: 'loss'"
    assert all("rank 1: KeyError: 'loss' (in TerminateOnNan)" in error for error in errors)


@pytest.mark.parametrize(
    ("output", "finding"),
    [
        (INF, "output has an infinity"),
        (complex(1, NAN), "output has a NaN"),
        (np.float32(NAN), "output has a NaN"),
        (np.array([[1, -INF]]), "output has an infinity"),
        (torch.tensor([INF, NAN], dtype=torch.bfloat16), "output has a NaN"),
        (torch.tensor(NAN, requires_grad=True), "output has a NaN"),
        (("name", None, {"loss": [0.5, torch.tensor(INF)]}), "output[2]['loss'][1] has an infinity"),
    ],
)
def test_it_says_where_the_value_is(output, finding):
    assert run([output], TerminateOnNan()).stop_reason.message == f"{finding} on rank 0"


@pytest.mark.parametrize(
    "output",
    [
        1e300,
        10**400,
        Fraction(1, 3),
        True,
        np.True_,
        "nan",
        [],
        np.array(["a"]),
        torch.empty(0),
        torch.arange(3),
    ],
    ids=lambda output: type(output).__name__,
)
def test_finite_outputs_pass(output):
    assert run([output], TerminateOnNan()).stop_reason is None


@pytest.mark.parametrize(("output", "text"), [(None, "is None"), ([{1.0}], r"output\[0\] is a set")])
def test_an_output_that_cannot_be_checked_is_refused(output, text):
    with pytest.raises(TypeError, match=text):
        run([output], TerminateOnNan())


def test_the_transform_must_be_callable():
    with pytest.raises(TypeError, match="output_transform must be callable, got 'loss'"):
        TerminateOnNan("loss")


def test_it_is_added_as_ignites_is():
    trainer = Engine(lambda engine, loss: (NAN, loss))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan(lambda output: output[1]))
    assert trainer.run([1.0, 2.0, INF, 3.0]).iteration == 3


def test_an_event_thins_out_the_checks():
    trainer = Engine(lambda engine, loss: loss)
    TerminateOnNan().attach(trainer, event=Events.ITERATION_COMPLETED(every=3))
    assert trainer.run([NAN] * 5).iteration == 3


def test_the_log_says_why_and_the_next_run_starts_clean(caplog):
    trainer = Engine(lambda engine, loss: loss)
    TerminateOnNan().attach(trainer)
    with caplog.at_level(logging.WARNING, "instep"):
        trainer.run([1.0, NAN])
    assert caplog.messages == [
        "TerminateOnNan stops the run at epoch 1, iteration 2: output has a NaN on rank 0"
    ]
    assert trainer.run([1.0, 2.0]).stop_reason is None


@pytest.mark.parametrize("order", [list, reversed])
def test_a_nan_outweighs_another_reason_at_the_same_step(order):
    trainer, limit = Engine(lambda engine, loss: loss), TimeLimit(1)
    limit.start_time -= 2
    for handler in order([limit, TerminateOnNan()]):
        handler.attach(trainer)
    assert trainer.run([NAN]).stop_reason.handler == "TerminateOnNan"
