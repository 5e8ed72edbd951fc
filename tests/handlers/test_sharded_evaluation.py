"""A sharded model needs all its ranks in each forward pass, also those whose data has run out."""

import random
from collections import Counter, defaultdict, namedtuple
from fractions import Fraction
from functools import partial
from types import SimpleNamespace

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, EventEnum, Events
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils.data import DataLoader, Subset, default_collate

from instep.distributed import eval_loader, local, parallelize, world
from instep.handlers import Validation, evaluate
from instep.metrics import Average, MeanAbsoluteError

from helpers import error_of, exchanges_so_far, mine
from meshes import (
    layers_only,
    line_mesh,
    nested,
    network,
    root_only,
    samples,
    square_mesh,
    square_of_ranks,  # noqa: F401
    tensor_parallel,
)

pytestmark = [pytest.mark.ranks(backends=["gloo"], min_size=2), pytest.mark.filterwarnings("error")]
on_two = pytest.mark.ranks(max_size=2)

Pair = namedtuple("Pair", "x y")


def expected(data):
    """From the unsharded model, on all samples at once."""
    x, y = data[:]
    return float(Fraction(int((network()(x) - y).abs().sum()), len(y))), len(y)


def predicting(model):
    return torch.no_grad()(lambda engine, batch: (model(batch[0]), batch[1]))


def scored(step, loader, metric_group=None, **options):
    evaluator, metric = Engine(step), MeanAbsoluteError(group=metric_group)
    metric.attach(evaluator, "error")
    return evaluate(evaluator, loader, **options)["error"], metric.num_samples


def own_part(data, counts):
    """Each rank has that many samples."""
    start = sum(counts[: world().rank])
    return Subset(data, range(start, start + mine(counts, 0)))


@pytest.mark.parametrize(
    "shard",
    [
        nested,
        root_only,
        layers_only,
        partial(nested, reshard_after_forward=False),
        partial(nested, reshard_after_forward=True),
    ],
    ids=["nested", "root only", "layers only", "stays gathered", "always resharded"],
)
def test_three_batches_give_the_one_rank_result(ranks, shard):
    found = ranks.run(lambda: scored(predicting(shard(network())), eval_loader(samples(5), 2)))
    assert found == [expected(samples(5))] * ranks.size


LOADERS = {
    "one batch": lambda data: eval_loader(data, 9),
    "a stream": lambda data: eval_loader(iter(list(data)), 4),
    "sharded": lambda data: eval_loader(own_part(data, [0, 8, 1][: world().size]), 2, sharded=True),
    "a DataLoader": lambda data: DataLoader(own_part(data, [1, 8]), 2),
    "a list": lambda data: list(DataLoader(own_part(data, [0, 9]), 2)),
    "a generator": lambda data: (batch for batch in DataLoader(own_part(data, [7, 2]), 2)),
    "a batch that cannot be sent": lambda data: eval_loader(
        data, 9, collate_fn=lambda rows: Pair(*default_collate(rows))
    ),
}


@pytest.mark.ranks(min_size=3, max_size=3)
@pytest.mark.parametrize("name", LOADERS)
def test_any_loader_may_leave_ranks_short_or_empty(ranks, name):
    found = ranks.run(lambda: scored(predicting(nested(network())), LOADERS[name](samples(9))))
    assert found == [expected(samples(9))] * 3


@on_two
def test_a_rank_that_can_get_no_batch_is_an_error_on_all(ranks):
    def job():
        return error_of(scored, predicting(nested(network())), mine([[Pair(*samples(2)[:])]], []))

    assert all("a Pair cannot be sent. Give every rank a batch" in error for error in ranks.run(job))


@pytest.mark.parametrize("count", [2, 19])
def test_hybrid_sharding(square, count):
    def job():
        return scored(predicting(nested(network(), square_mesh())), eval_loader(samples(count), 4))

    assert square.run(job) == [expected(samples(count))] * 4


@pytest.mark.parametrize("is_fully_sharded", [False, True], ids=["alone", "with fully_shard"])
@pytest.mark.parametrize(
    ("layout", "metric_on", "evaluate_on"),
    [
        (None, "dp", "dp"),
        (None, "dp", None),
        (Shard(1), "dp", "dp"),
        (Shard(1), None, None),
        (Partial(), None, None),
    ],
    ids=str,
)
def test_tensor_parallelism(square, is_fully_sharded, layout, metric_on, evaluate_on):
    def job():
        mesh, output = square_mesh(), {"output_layouts": layout, "use_local_output": layout is None}
        model = tensor_parallel(network(), **output)
        step = predicting(nested(model, mesh["dp"]) if is_fully_sharded else model)
        loaders = [eval_loader(samples(count), 4, group=mesh["dp"]) for count in (3, 19)]
        group = evaluate_on and mesh[evaluate_on]
        return [scored(step, loader, metric_on and mesh[metric_on], group=group) for loader in loaders]

    assert square.run(job) == [[expected(samples(3)), expected(samples(19))]] * 4


@pytest.mark.parametrize("as_list", [False, True], ids=["eval_loader", "a list"])
def test_a_metric_that_lacks_the_loaders_group_is_told(square, as_list):
    def job():
        loader = eval_loader(samples(19), 4, group=square_mesh()["dp"])
        return scored(predicting(tensor_parallel(network())), list(loader) if as_list else loader)

    with pytest.warns(UserWarning, match="MeanAbsoluteError counts each sample 2 times: ranks 0, 1 of its"):
        square.run(job)
    assert all(len(caught) == 1 and 'group=mesh["dp"]' in caught[0] for caught in square.warnings)


def test_partners_in_tensor_parallelism_need_the_same_batches(square):
    def job(count):
        return error_of(scored, predicting(tensor_parallel(network())), eval_loader(samples(count), 4))

    assert all("has run out on rank 3, but not on rank 2" in error for error in square.run(job, 12))
    with pytest.warns(UserWarning, match=r'first batches of ranks 0, 1 differ.*group=mesh\["dp"\]'):
        square.run(job, 16)


@on_two
def test_predictions_that_are_sharded_by_rows_need_no_rank_that_has_run_out(ranks):
    def job(placement):
        predict = predicting(nested(network()))

        def step(engine, batch):
            return tuple(
                DTensor.from_local(each, line_mesh(), [placement]) for each in predict(engine, batch)
            )

        run = partial(scored, step, eval_loader(samples(5), 2))
        return run() if placement.is_shard() else error_of(run)

    assert ranks.run(job, Shard(0)) == [expected(samples(5))] * 2
    assert all("but the data has run out on rank 1" in error for error in ranks.run(job, Partial()))


@on_two
def test_the_model_is_never_gathered_whole(ranks):
    def job():
        model, gathered = layers_only(network()), []

        def look(*_):
            gathered.append(sum(not isinstance(layer.weight, DTensor) for layer in model[::2]))

        for layer in model:
            layer.register_forward_pre_hook(look)
        scored(predicting(model), eval_loader(samples(5), 2))
        return gathered

    assert ranks.run(job) == [[1, 0, 1, 1, 0, 1]] * 2


class StepEvents(EventEnum):
    PREDICTED = "predicted"


@on_two
def test_a_repeated_batch_leaves_no_trace(ranks):
    def job():
        model = nested(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        by_hand, ignites, fired = defaultdict(Average), ignite.metrics.MeanAbsoluteError(), []

        @torch.no_grad()
        def step(engine, batch):
            x = batch.pop("x")
            by_hand["all"].update(model(x)[:, :1])
            ignites.update((x, x))
            engine.state.sizes.append(len(x))
            engine.state.total += len(x)
            engine.state.drawn = random.random(), torch.rand(1).item()
            engine.fire_event(StepEvents.PREDICTED)
            return len(x)

        evaluator = Engine(step)
        evaluator.register_events(*StepEvents)
        evaluator.on(StepEvents.PREDICTED | Events.ITERATION_COMPLETED)(lambda: fired.append(1))
        evaluator.state.sizes, evaluator.state.total = [], torch.tensor(0)
        random.seed(0)
        torch.manual_seed(0)
        evaluate(
            evaluator,
            [{"x": torch.randn(size, 3, generator=torch.Generator())} for size in mine(sizes_by_rank)],
        )
        by_hand["all"].compute()
        state = evaluator.state
        return {
            "state": (state.iteration, state.output, state.sizes, state.total.item()),
            "events": len(fired),
            "samples": (by_hand["all"].num_samples, ignites._num_examples),
            "BatchNorm": model[1].num_batches_tracked.item(),
            "next draws": (random.random(), torch.rand(1).item()),
        }

    def draws_after(count):
        numbers, generator = random.Random(0), torch.Generator().manual_seed(0)
        return [(numbers.random(), torch.rand(1, generator=generator).item()) for _ in range(count + 1)][-1]

    sizes_by_rank = [[2, 3, 4], [5]]
    assert ranks.run(job) == [
        {
            "state": (len(sizes), sizes[-1], sizes, sum(sizes)),
            "events": 2 * len(sizes),
            "samples": (14, sum(sizes)),
            "BatchNorm": len(sizes),
            "next draws": draws_after(len(sizes)),
        }
        for sizes in sizes_by_rank
    ]


@on_two
@pytest.mark.parametrize(
    ("name", "collect"),
    [
        ("found.rows", lambda found, engine: found.rows.append(1)),
        ("found.count", lambda found, engine: setattr(found, "count", found.count + 1)),
        ("found.total", lambda found, engine: found.total.add_(1)),
        (r"found.by_class\[0\]", lambda found, engine: found.by_class.update([0])),
        ("engine.rows", lambda found, engine: engine.rows.append(1)),
        (
            "engine.state.meter.count",
            lambda found, engine: setattr(m := engine.state.meter, "count", m.count + 1),
        ),
    ],
)
def test_a_step_that_collects_by_itself_is_told_on_the_rank_that_repeats(ranks, name, collect):
    def job():
        model, found = nested(network()), nn.Module()
        found.rows, found.count, found.total, found.by_class = [], 0, torch.zeros(()), Counter()
        evaluator = Engine(torch.no_grad()(lambda engine, batch: (model(batch[0]), collect(found, engine))))
        evaluator.rows, evaluator.state.meter = [], SimpleNamespace(count=0)
        evaluate(evaluator, eval_loader(samples(5), 2))

    with pytest.warns(UserWarning, match=f"adds to {name},.*ITERATION_COMPLETED"):
        ranks.run(job)
    assert list(map(len, ranks.warnings)) == [0, 1]


@on_two
def test_a_layer_that_the_step_refers_to_is_not_taken_for_tensor_parallel(ranks):
    def job():
        head = (model := nested(network()))[2]
        step = torch.no_grad()(lambda engine, batch: (model(batch[0])[:, : head.out_features], batch[1]))
        return scored(step, eval_loader(samples(5), 2))

    assert ranks.run(job) == [expected(samples(5))] * 2


@on_two
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_fsdp_is_kept_in_step(ranks):
    def job():
        wrap, model = partial(FullyShardedDataParallel, device_id=torch.device("cpu")), network()
        model[0] = wrap(model[0])
        return scored(predicting(wrap(model)), eval_loader(samples(5), 2))

    assert ranks.run(job) == [expected(samples(5))] * 2


@on_two
def test_ranks_that_evaluate_a_sharded_model_alone_are_told_and_it_is_left_sharded(ranks):
    def job():
        scored(predicting(model := nested(network())), DataLoader(samples(4), 2), local(), group=local())
        return [isinstance(each, DTensor) for each in model.parameters()]

    with pytest.warns(UserWarning, match="calls a sharded FSDPSequential.*model="):
        assert ranks.run(job) == [[True] * 4] * 2


def with_batch_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 4), nn.Dropout())


@on_two
@pytest.mark.parametrize("shard", [nested, layers_only])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_has_the_same_bits_as_without_validation(ranks, shard, mode):
    def job(validates):
        model = shard(with_batch_norm())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

        def train(engine, batch):
            (model.train()(batch[0]) - batch[1]).square().mean().backward()

        def take_step():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        trainer = Engine(train)
        if validates:
            evaluator = Engine(mode()(lambda engine, batch: model.eval()(batch[0])))
            # Before the first forward pass, and between each backward pass and its step.
            event = Events.STARTED | Events.ITERATION_COMPLETED
            Validation(evaluator, eval_loader(samples(5), 2), event=event).attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, take_step)
        trainer.run(eval_loader(samples(24), 4))
        state = model.state_dict().values()
        return [(each.to_local() if isinstance(each, DTensor) else each).tolist() for each in state]

    assert ranks.run(job, True) == ranks.run(job, False)


@on_two
def test_all_ranks_evaluate_with_rank_0s_buffers(ranks):
    def job():
        model = nested(nn.Sequential(nn.BatchNorm1d(1, eps=0.75)).eval())
        model[0].running_var.fill_(0.25)
        model[0].running_mean.fill_(mine([3.0, 50.0]))
        batch = torch.full((1, 1), mine([10.0, 20.0])), torch.zeros(1, 1)
        return scored(predicting(model), [batch]), model[0].running_mean.item()

    assert ranks.run(job) == [((12, 2), 3), ((12, 2), 50)]


def test_buffers_are_not_copied_between_partners_in_tensor_parallelism(square):
    def job():
        model = tensor_parallel(network())
        model.register_buffer("offset", torch.tensor(world().rank))
        evaluator = Engine(lambda engine, batch: model.offset.item())
        evaluate(evaluator, [0])
        return evaluator.state.output, model.offset.item()

    assert square.run(job) == [(0, 0), (1, 1), (0, 2), (1, 3)]


def stopping_rank_1(stop, event):
    evaluator, metric = Engine(predicting(model := nested(network()))), MeanAbsoluteError()
    metric.attach(evaluator, "error")
    if world().rank == 1:
        evaluator.add_event_handler(event(once=1), stop)
    error = error_of(evaluate, evaluator, eval_loader(samples(12), 2))
    return error, metric.num_samples, scored(predicting(model), eval_loader(samples(5), 2))


@on_two
@pytest.mark.parametrize("event", [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED], ids=str)
@pytest.mark.parametrize(
    ("stop", "text"),
    [(Engine.terminate, "rank 1: was terminated"), (lambda: 1 / 0, "ZeroDivisionError")],
    ids=["terminate", "an exception"],
)
def test_a_rank_that_stops_is_an_error_on_all_and_the_next_run_works(ranks, event, stop, text):
    for error, _, afterwards in ranks.run(stopping_rank_1, stop, event):
        assert text in error
        assert afterwards == expected(samples(5))


@on_two
def test_a_rank_may_end_its_epoch_early(ranks):
    found = ranks.run(stopping_rank_1, Engine.terminate_epoch, Events.ITERATION_COMPLETED)
    assert found == [(None, 8, expected(samples(5)))] * 2


@pytest.mark.parametrize("is_fully_sharded", [False, True], ids=["alone", "with fully_shard"])
def test_an_exception_reaches_the_ranks_outside_evaluates_group(square, is_fully_sharded):
    def job():
        group, model = square_mesh()["dp"], tensor_parallel(network())
        step = predicting(nested(model, group) if is_fully_sharded else model)

        def batches():
            yield from eval_loader(samples(8), 2, group=group)
            if world().rank == 3:
                raise OSError("unreadable image")

        error = error_of(partial(scored, step, batches(), group, group=group))
        return error, scored(step, eval_loader(samples(5), 2, group=group), group, group=group)

    for error, afterwards in square.run(job):
        assert "OSError: unreadable image" in error
        assert afterwards == expected(samples(5))


@on_two
def test_a_model_that_cannot_be_found_is_asked_for(new_workers, ranks):
    def job(is_given):
        model = nested(network())
        hidden, no_weights = iter(lambda: model, None), nn.Identity()
        step = torch.no_grad()(lambda engine, batch: (next(hidden)(batch[0]), no_weights(batch[1])))
        return scored(step, eval_loader(samples(5 if is_given else 4), 2), model=model if is_given else None)

    assert ranks.run(job, True) == [expected(samples(5))] * 2
    with pytest.warns(UserWarning, match="calls a sharded FSDPSequential.*model="):
        ranks.run(job, False)


@on_two
def test_one_rank_may_evaluate_a_copy_beside_a_sharded_model(ranks):
    def job():
        models = {"sharded": nested(network()), "copy": network()}
        step = torch.no_grad()(lambda engine, batch: (models["copy"](batch[0]), batch[1]))
        return scored(step, DataLoader(samples(5), 2), local(), group=local()) if world().rank == 0 else None

    assert ranks.run(job) == [expected(samples(5)), None]


@on_two
def test_an_unsharded_model_costs_no_exchange_for_each_step(ranks):
    def job():
        before = exchanges_so_far()
        scored(predicting(network()), eval_loader(samples(19), 2))
        return exchanges_so_far() - before

    # The start, the metric and the end.
    assert ranks.run(job) == [3, 3]


@on_two
def test_parallelize_refuses_a_sharded_model(ranks):
    def job():
        model = nested(network())
        return error_of(parallelize, model, torch.optim.SGD(model.parameters()))

    assert all("this model is sharded. Leave parallelize out" in error for error in ranks.run(job))
