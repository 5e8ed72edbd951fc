import io
import math
from fractions import Fraction

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, Events

import instep.metrics
from instep.distributed import local, world
from instep.handlers import Checkpoint
from instep.metrics import (
    Accuracy,
    MeanAbsoluteError,
    MeanSquaredError,
    MetricGroup,
    RunningAverage,
    RunningEpochWise,
    SingleEpochRunningBatchWise,
)

from catalogue import assert_close, seeded
from helpers import error_of, exchanges_so_far, mine, on_device

STEPS = torch.randn(7, 5, generator=seeded(0)).tolist()


def of_output(package=instep.metrics, **options):
    return package.RunningAverage(output_transform=lambda output: output, **options)


def history(metric, data, epochs=1, engine=None, **attach):
    """The value in the engine's metrics after each iteration."""
    engine, seen = engine or Engine(lambda _, batch: batch), []
    metric.attach(engine, "average", **attach)
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append(engine.state.metrics.get("average"))
    )
    engine.run(data, max_epochs=epochs)
    return seen


def mean(values):
    return float(sum(map(Fraction, values)) / len(values))


def smoothed(values, alpha):
    averages = values[:1]
    for value in values[1:]:
        averages.append(averages[-1] * alpha + (1 - alpha) * value)
    return averages


def my_share(samples):
    return samples[world().rank :: world().size]


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.ranks(min_size=2)
def test_ranks_count_by_their_samples(ranks):
    def job():
        losses = on_device(mine([[1, 1, 1], [5]], []), torch.float32)
        with_size = (losses.cpu().mean().to(losses.device), len(losses))
        return [
            history(of_output(per_sample=True), [losses]),
            history(of_output(), [with_size]),
            history(of_output(), [mine([1.0, 5.0], 3.0)]),
        ]

    assert ranks.run(job) == [[[2.0], [2.0], [3.0]]] * ranks.size


def test_same_steps_give_the_same_bits(ranks):
    def job():
        shares = [on_device(my_share(step)) for step in STEPS]
        pairs = [(share, on_device([0.0] * len(share))) for share in shares]
        return [
            history(of_output(alpha=0.9, per_sample=True), shares),
            history(RunningAverage(MeanAbsoluteError(), alpha=0.9), pairs),
        ]

    expected = [smoothed([mean([f(x) for x in step]) for step in STEPS], 0.9) for f in (float, abs)]
    assert ranks.run(job) == [expected] * ranks.size


def test_every_pools_the_steps_between_meetings(ranks):
    def job():
        before = exchanges_so_far()
        seen = history(of_output(alpha=0.5, per_sample=True, every=3), list(map(my_share, STEPS)))
        return seen, exchanges_so_far() - before

    first = mean(STEPS[0])
    third = first * 0.25 + 0.75 * mean(STEPS[1] + STEPS[2])
    sixth = third * 0.125 + 0.875 * mean(STEPS[3] + STEPS[4] + STEPS[5])
    by_rank = ranks.run(job)
    assert [seen for seen, _ in by_rank] == [[first] * 2 + [third] * 3 + [sixth] * 2] * ranks.size
    assert ranks.size == 1 or {exchanges for _, exchanges in by_rank} == {3}


@pytest.mark.ranks(min_size=2)
def test_unequal_steps_on_local_do_not_wait(ranks):
    def job():
        steps, before = mine([[4.0, 8.0, 2.0]], [2.0, 6.0]), exchanges_so_far()
        of_metric = RunningAverage(MeanAbsoluteError(), alpha=0.5, group=local())
        return (
            history(of_output(alpha=0.5, group=local()), steps),
            history(of_metric, [([step], [0.0]) for step in steps]),
            exchanges_so_far() - before,
        )

    assert ranks.run(job) == [([4, 6, 4], [4, 6, 4], 0)] + [([2, 4], [2, 4], 0)] * (ranks.size - 1)


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize(("epochs", "others_at"), [(1, "barrier"), (2, "step 3 in epoch 2")])
def test_unequal_steps_are_an_error(ranks, epochs, others_at):
    def train():
        history(of_output(), mine([[1.0] * 3], [1.0] * 2), epochs)
        world().barrier()

    for error in ranks.run(error_of, train):
        assert error.startswith("MismatchError")
        assert "step 3 in epoch 1 of RunningAverage" in error
        assert others_at in error


def test_state_moves_between_world_sizes_in_the_middle_of_a_window(ranks):
    def fed(steps, state=None):
        metric = of_output(alpha=0.9, per_sample=True, every=3)
        if state:
            metric.load_state_dict(reloaded(state))
        for step in steps:
            metric.update(my_share(step))
        return metric

    expected = fed(STEPS).compute()
    for state in ranks.run(lambda: fed(STEPS[:4]).state_dict()):
        assert fed(STEPS[4:], state).compute() == expected
    state = fed(STEPS[:4]).state_dict()
    assert ranks.run(lambda: fed(STEPS[4:], state).compute()) == [expected] * ranks.size


@pytest.mark.parametrize("usage", ["running_batch_wise", "single_epoch_running_batch_wise"])
@pytest.mark.parametrize("stop", [2, 3])
def test_a_resumed_run_goes_on_from_the_loaded_value(usage, stop):
    def counting():
        return Engine(lambda engine, _: float(engine.state.iteration**2))

    first, engine, saved = of_output(alpha=0.5), counting(), {}
    first.attach(engine, "saved", usage)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda: saved.update(first.state_dict()))
    expected = history(of_output(alpha=0.5), range(3), 2, engine, usage=usage)

    second, engine = of_output(alpha=0.5), counting()
    second.load_state_dict(saved)
    engine.load_state_dict({"iteration": stop, "epoch_length": 3, "max_epochs": 2})
    assert history(second, range(3), 2, engine, usage=usage) == expected[stop:]


def test_resumed_by_a_checkpoint(tmp_path):
    def train(folder, stop=0):
        engine, metric = Engine(lambda engine, _: float(engine.state.iteration**2)), of_output(alpha=0.5)
        Checkpoint({"trainer": engine, "average": metric}, str(tmp_path / folder), resume=True).attach(engine)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: engine.state.iteration == stop and engine.terminate()
        )
        return history(metric, range(3), 2, engine)

    assert train("interrupted", stop=4) + train("interrupted") == train("whole")


def test_a_new_run_starts_afresh():
    (metric := of_output()).update(9.0)
    metric.load_state_dict(metric.state_dict())
    assert history(metric, [1.0]) == [1.0]


def test_state_is_versioned_and_checked():
    state = of_output(alpha=0.5).state_dict()
    with pytest.raises(ValueError, match=r"alpha=0\.5"):
        of_output(alpha=0.9).load_state_dict(state)
    with pytest.raises(ValueError, match="version 99"):
        of_output(alpha=0.5).load_state_dict({**state, "instep_metric_version": 99})


def test_state_for_ignites_containers():
    first, second = of_output(alpha=0.5, every=3), of_output(alpha=0.5, every=3)
    first.update(8.0)
    first.update(2.0)
    second._load_state_dict_per_rank(first._state_dict_per_rank())
    second.update(6.0)
    assert second.compute() == 5.0


@pytest.mark.parametrize(
    "usage", ["running_batch_wise", RunningEpochWise(), SingleEpochRunningBatchWise()], ids=type
)
@pytest.mark.parametrize(
    ("make", "data"),
    [
        (lambda m: of_output(m, alpha=0.7), STEPS[0]),
        (lambda m: of_output(m), list(torch.tensor(STEPS[0]))),
        (lambda m: m.RunningAverage(m.MeanSquaredError()), list(torch.tensor(STEPS[:6]).view(3, 2, 5))),
        (
            lambda m: m.RunningAverage(m.MeanSquaredError() ** 0.5),
            list(torch.tensor(STEPS[:6]).view(3, 2, 5)),
        ),
    ],
    ids=["floats", "tensors", "metric", "arithmetic"],
)
def test_agrees_with_ignite(make, data, usage):
    data = [tuple(each) if torch.is_tensor(each) and each.ndim else each for each in data]
    ours, theirs = (history(make(m), data, 3, usage=usage) for m in (instep.metrics, ignite.metrics))
    assert_close(ours, theirs, 1e-5, typed=True)


@pytest.mark.parametrize("epoch_bound", [True, False])
def test_epoch_bound(epoch_bound):
    with pytest.warns(UserWarning, match="epoch_bound is deprecated"):
        metric = of_output(alpha=0.5, epoch_bound=epoch_bound)
    assert history(metric, [0.0, 8.0], 2) == ([0, 4, 0, 4] if epoch_bound else [0, 4, 2, 5])


def test_each_element_is_averaged_apart_and_the_kind_of_value_is_kept():
    vectors, tensors, floats = (of_output(alpha=0.5) for _ in range(3))
    assert floats.compute() is None
    for step in torch.tensor([[0.0, 2.0], [4.0, 4.0]], requires_grad=True):
        vectors.update(step)
        tensors.update(step[0])
        floats.update(step[0].item())
    assert vectors.compute().tolist() == [2.0, 3.0]
    assert torch.equal(tensors.compute(), torch.tensor(2.0).double())
    assert not tensors.compute().requires_grad
    assert repr(floats.compute()) == "2.0"


def test_a_source_with_several_results():
    errors = MetricGroup({"mae": MeanAbsoluteError(), "mse": MeanSquaredError()})
    seen = history(RunningAverage(errors, alpha=0.5), [([0.0], [1.0]), ([0.0], [3.0])])
    assert seen[-1] == {"mae": 2.0, "mse": 5.0}


def test_ignites_metric_as_the_source():
    data = [(torch.zeros(1), torch.full((1,), error)) for error in (1.0, 3.0)]
    assert history(RunningAverage(ignite.metrics.MeanAbsoluteError(), alpha=0.5), data) == [1.0, 2.0]


def test_as_an_operand_and_as_a_member():
    data = [{"pair": ([1], [1])}, {"pair": ([0], [1])}]

    def accuracy():
        return RunningAverage(Accuracy(lambda output: output["pair"]), alpha=0.75)

    assert history(100 * accuracy(), data, usage="running_batch_wise") == [100, 75]
    assert history(MetricGroup({"a": accuracy()}), data, usage="running_batch_wise")[-1] == {"a": 0.75}


def test_a_source_that_is_updated_by_hand():
    metric = RunningAverage(source := MeanAbsoluteError())
    source.update(([0.0, 0.0], [1.0, 3.0]))
    metric.update(None)
    assert (metric.compute(), metric.num_samples) == (2.0, 2)


def test_detach_leaves_nothing_behind():
    engine, metric = Engine(lambda _, batch: batch), RunningAverage(Accuracy())
    metric.attach(engine, "accuracy")
    assert metric.is_attached(engine)
    metric.detach(engine)
    assert not any(engine._event_handlers.values())


def test_a_step_without_samples_is_left_out():
    with pytest.warns(RuntimeWarning, match="leaves out step 2"):
        assert history(of_output(alpha=0.5), [(2.0, 1), (math.nan, 0), (4.0, 1)]) == [2, 2, 3]


def test_nan_names_its_rank(ranks):
    def job():
        return history(of_output(), [math.nan if world().rank == world().size - 1 else 1.0])[0]

    with pytest.warns(RuntimeWarning, match=f"NaN: 1 on rank {ranks.size - 1}"):
        assert all(map(math.isnan, ranks.run(job)))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("loss", "TypeError: The output must be a tensor"),
        (None, "TypeError: The output must be a tensor"),
        ((1.0, 2, 3), "TypeError: The output must be a number or a tensor, got a tuple of 3"),
        ((torch.ones(2), torch.ones(2)), "ValueError: The batch size must be one number"),
    ],
)
def test_a_bad_output_changes_nothing(output, message):
    (metric := of_output(alpha=0.5)).update(2.0)
    assert error_of(metric.update, output).startswith(message)
    metric.update(4.0)
    assert metric.compute() == 3.0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (RunningAverage, "needs a metric as src, or an output_transform"),
        (lambda: RunningAverage(len), "src must be a metric"),
        (lambda: of_output(alpha=0), "alpha must be above 0"),
        (lambda: of_output(alpha=1.5), "alpha must be at most 1"),
        (lambda: of_output(every=0), "every must be at least 1"),
        (lambda: of_output(src=Accuracy()), "cannot be given together with src"),
        (lambda: RunningAverage(Accuracy(), device="cpu"), "cannot be given together with src"),
        (lambda: RunningAverage(Accuracy(group=world()), group=local()), "group was given twice"),
        (lambda: RunningAverage(ignite.metrics.Accuracy(), group=local()), "synchronises itself"),
    ],
)
def test_bad_arguments(build, message):
    assert message in error_of(build)
