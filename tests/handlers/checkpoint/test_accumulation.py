"""Jobs that accumulate gradients, stopped at every step, against the same jobs left alone."""

import io
import signal
import zipfile
from contextlib import nullcontext, suppress

import pytest
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.utils.data import TensorDataset

from instep.distributed import launch, parallelize, train_loader, world
from instep.handlers import Checkpoint, Preemption, TimeLimit
from instep.handlers.checkpoint.resume import differences

from checkpoints import names_in, preempt, seeded, weights_of
from helpers import on_device

STEP = Events.ITERATION_COMPLETED
# Two epochs of five steps, so an epoch ends inside an accumulation.
STEPS, EVERY = 10, 4


def regression_data():
    values = torch.randn(30, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(values[:, :3], values[:, 3:])


def parallel_job(make_trainer, **options):
    # Under XLA it seeds all replicas at once, and parallelize sets them apart.
    world().barrier()
    torch.manual_seed(0 if world().backend == "xla" else world().rank)
    world().barrier()
    dropout = [] if world().backend == "threads" else [nn.Dropout(0.25)]
    model = seeded(nn.Sequential(nn.Linear(3, 4), *dropout, nn.Linear(4, 1)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    model, optimizer = parallelize(model, optimizer, reproducible=world().size > 2, **options)
    return {"trainer": make_trainer(model, optimizer), "model": model, "optimizer": optimizer}


def ignites():
    def make_trainer(model, optimizer):
        return create_supervised_trainer(model, optimizer, nn.MSELoss(), gradient_accumulation_steps=EVERY)

    return parallel_job(make_trainer)


def without_sync():
    def make_trainer(model, optimizer):
        def step(engine, batch):
            is_last = engine.state.iteration % EVERY == 0
            with nullcontext() if is_last else model.no_sync():
                nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()

        return Engine(step)

    return parallel_job(make_trainer)


def train(build, folder, stop=None, event=Events.EPOCH_COMPLETED):
    to_save = build()
    trainer = to_save["trainer"]
    Checkpoint(to_save, folder, resume=True).attach(trainer, event=event)
    if stop is not None:
        stop(trainer)
    with suppress(ZeroDivisionError):
        trainer.run(train_loader(regression_data(), 6), max_epochs=2)
    return trainer.state.iteration, weights_of(to_save["model"])


def one_step_at_a_time(build, folder):
    """Returns the undisturbed result, and that of a job that is built anew for each step."""
    whole = train(build, folder / "whole")
    stops = [
        train(build, folder / "parts", lambda t: t.add_event_handler(STEP, t.terminate)) for _ in range(STEPS)
    ]
    assert [iteration for iteration, _ in stops] == list(range(1, STEPS + 1))
    return whole, train(build, folder / "parts")


def record_in(folder):
    with zipfile.ZipFile(folder / names_in(folder)[-1]) as archive:
        (name,) = [name for name in archive.namelist() if name.endswith("run.pt")]
        return torch.load(io.BytesIO(archive.read(name)), weights_only=True)


def saved_gradients(folder):
    saved = record_in(folder)["gradients"]
    return [name for name, each in saved["writer"].items() if torch.is_tensor(each)], list(saved["by_rank"])


@pytest.mark.slow
@pytest.mark.parametrize("build", [ignites, without_sync])
def test_it_ends_with_the_same_bits_from_every_step(ranks, tmp_path, build):
    for whole, parts in ranks.run(one_step_at_a_time, build, tmp_path):
        assert parts == whole
    assert ranks.warnings == [[]] * ranks.size


def by_signal(trainer, step):
    Preemption().attach(trainer)
    trainer.add_event_handler(STEP(once=step), lambda: signal.raise_signal(signal.SIGTERM))


def by_the_clock(trainer, step):
    limit = TimeLimit(1000)
    limit.attach(trainer)
    trainer.add_event_handler(STEP(once=step), lambda: setattr(limit, "limit_sec", 0))


def by_a_crash(trainer, step):
    trainer.add_event_handler(Events.ITERATION_STARTED(once=step + 1), lambda: 1 / 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("step", [4, 5, 6, 7])
@pytest.mark.parametrize(
    ("stop", "event"),
    [
        (by_signal, None),
        (by_the_clock, None),
        (by_a_crash, STEP),
        (by_a_crash, STEP(every=3)),
        (by_a_crash, None),
    ],
)
def test_whatever_stopped_it(tmp_path, stop, event, step):
    reached, _ = train(ignites, tmp_path / "parts", lambda trainer: stop(trainer, step), event)
    assert reached == step + (stop is by_a_crash)
    assert train(ignites, tmp_path / "parts") == train(ignites, tmp_path / "whole")


def alone(model, step, **others):
    return {
        "trainer": Engine(lambda engine, batch: step(engine.state.iteration, *batch)),
        "model": model,
        **others,
    }


def with_a_scaler():
    """The gradients of step 2 are NaN, and each epoch's end steps with what there is."""
    model, scaler = seeded(nn.Linear(3, 1)), torch.amp.GradScaler("cpu", growth_interval=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)

    def update():
        if model.bias.grad is not None:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    def step(number, x, y):
        scaler.scale((model(x) - y).square().mean() * (torch.nan if number == 2 else 1)).backward()
        if number % EVERY == 0:
            update()

    to_save = alone(model, step, optimizer=optimizer, scaler=scaler)
    to_save["trainer"].add_event_handler(Events.EPOCH_COMPLETED, update)
    return to_save


def with_ignites_scaler():
    to_save = with_a_scaler()
    to_save["trainer"].state.scaler = to_save.pop("scaler")
    return to_save


def with_two_optimizers():
    """They step at different times, and share a parameter."""
    model = seeded(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)))
    first = torch.optim.Adam([*model[0].parameters(), model[1].bias], lr=0.125)
    second = torch.optim.SGD(model[1].parameters(), lr=0.125, momentum=0.5)

    def step(number, x, y):
        (model(x) - y).square().mean().backward()
        if number % 2 == 0:
            first.step()
            model[0].zero_grad()
        if number % 3 == 0:
            second.step()
            second.zero_grad()

    return alone(model, step, optimizers=[first, second])


def with_sparse_gradients():
    model = seeded(nn.Embedding(5, 1, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.125)

    def step(number, x, y):
        (model((x * 7).long() % 5).sum(1) - y).square().mean().backward()
        if number % EVERY == 0:
            optimizer.step()
            optimizer.zero_grad()

    return alone(model, step, optimizer=optimizer)


def stepping_first():
    """The optimizer is not in to_save."""
    model = seeded(nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)

    def step(number, x, y):
        if number % EVERY == 1:
            optimizer.step()
            optimizer.zero_grad()
        (model(x) - y).square().mean().backward()

    return alone(model, step)


def with_torchscript():
    model = torch.jit.script(seeded(nn.Sequential(nn.Linear(3, 1))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    trainer = create_supervised_trainer(model, optimizer, nn.MSELoss(), gradient_accumulation_steps=EVERY)
    return {"trainer": trainer, "model": model, "optimizer": optimizer}


def zeroing_in_place():
    """Momentum moves a head that gets no gradient, because its old one is zeroed and not dropped."""
    model = seeded(nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)

    def step(number, x, y):
        if number % 2:
            optimizer.zero_grad(set_to_none=False)
        (model[number > 4](x) - y).square().mean().backward()
        if number % 2 == 0:
            optimizer.step()

    return alone(model, step, optimizer=optimizer)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "ignore:Validating sparse tensor invariants")
@pytest.mark.parametrize(
    "build",
    [
        with_a_scaler,
        with_ignites_scaler,
        with_two_optimizers,
        with_sparse_gradients,
        stepping_first,
        with_torchscript,
        zeroing_in_place,
    ],
)
def test_steps_that_are_written_by_hand(tmp_path, build):
    whole, parts = one_step_at_a_time(build, tmp_path)
    assert parts == whole
    assert whole[1] != weights_of(build()["model"])


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_only_gradients_that_await_a_step_are_saved_and_equal_ones_once(ranks, tmp_path, with_optimizer):
    def build():
        return {key: each for key, each in ignites().items() if with_optimizer or key != "optimizer"}

    counts = []
    for step in (3, 4, 5):
        ranks.run(train, build, tmp_path, lambda trainer, step=step: preempt(trainer, STEP(once=step)))
        names, other_ranks = saved_gradients(tmp_path)
        counts.append(len(names))
        assert other_ranks == []
    assert counts == [4, 0, 4]


def own_gradient(folder, start):
    """Each rank's gradient is ``start`` plus four times its rank. Returns what it has at the end."""
    model = seeded(nn.Linear(1, 1, bias=False)).to(world().device)
    trainer = Engine(lambda engine, batch: model(on_device([start + 4.0 * world().rank])).sum().backward())
    to_save = {"trainer": trainer, "model": model, "optimizer": torch.optim.SGD(model.parameters())}
    Checkpoint(to_save, folder, resume=True, save_on_rank=world().size - 1)
    trainer.run([0])
    return model.weight.grad.item()


@pytest.mark.ranks(min_size=2)
def test_large_gradients_go_to_the_writer_one_rank_at_a_time(ranks, tmp_path):
    def job():
        limit = differences._MOST_BYTES_PER_GATHER
        world().barrier()
        differences._MOST_BYTES_PER_GATHER = 0
        try:
            return own_gradient(tmp_path, 1), own_gradient(tmp_path, 100)
        finally:
            differences._MOST_BYTES_PER_GATHER = limit

    assert ranks.run(job) == [(1 + 4 * rank,) * 2 for rank in range(ranks.size)]
    assert saved_gradients(tmp_path) == (["['model'].weight"], list(range(ranks.size - 1)))


def test_another_world_size_goes_on_with_the_mean_and_is_told(ranks, tmp_path):
    assert launch(own_gradient, tmp_path, 1, backend="threads", nprocs=4) == [1, 5, 9, 13]
    with pytest.warns(UserWarning, match="middle of a gradient accumulation at a world size of 4"):
        assert ranks.run(own_gradient, tmp_path, 100) == [7] * ranks.size


def test_equal_gradients_suit_any_world_size(ranks, tmp_path):
    own_gradient(tmp_path, 1)
    assert ranks.run(own_gradient, tmp_path, 100) == [1] * ranks.size
    assert ranks.warnings == [[]] * ranks.size


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_ddp_keeps_each_ranks_buffers_until_it_next_syncs(ranks, tmp_path):
    def run(folder, stop_at):
        norm = nn.BatchNorm1d(1)
        optimizer = torch.optim.SGD(norm.parameters())
        model, _ = parallelize(norm, optimizer)

        def step(engine, batch):
            with model.no_sync():
                model(torch.tensor([[1.0], [batch + world().rank]])).sum().backward()

        trainer = Engine(step)
        Checkpoint(
            {"trainer": trainer, "model": model, "optimizer": optimizer}, tmp_path / folder, resume=True
        )
        preempt(trainer, STEP(once=stop_at))
        trainer.run([2, 3])
        return norm.running_mean.item()

    for whole, _, resumed in ranks.run(lambda: [run("whole", 9), run("parts", 1), run("parts", 9)]):
        assert resumed == whole


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
@pytest.mark.filterwarnings("ignore:`TorchScript`:DeprecationWarning")
def test_with_a_sharded_optimizer_and_gradients_in_ddps_buckets(ranks, tmp_path):
    def build():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        bare = seeded(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)))
        model = nn.parallel.DistributedDataParallel(bare, gradient_as_bucket_view=True)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.125)
        trainer = create_supervised_trainer(model, optimizer, nn.MSELoss(), gradient_accumulation_steps=EVERY)
        return {"trainer": trainer, "model": model, "optimizer": optimizer}

    for whole, parts in ranks.run(one_step_at_a_time, build, tmp_path):
        assert parts == whole
