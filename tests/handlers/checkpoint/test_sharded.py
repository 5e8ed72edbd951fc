"""Sharded models are saved in parts, and come back at any world size, sharded or not."""

import copy
import shutil
import sys
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ignite.engine import Engine, Events
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from instep.distributed import local, world
from instep.handlers import Checkpoint, DiskSaver
from instep.testing.ranks import Ranks

from checkpoints import counting_job, names_in, seeded
from helpers import error_of, rise_in_memory
from meshes import (
    line_mesh,
    nested,
    network,
    root_only,
    samples,
    square_mesh,
    square_of_ranks,  # noqa: F401
    tensor_parallel,
)
from sharded_jobs import run, state_on_resuming, training, unsharded, whole, whole_state

on_gloo = pytest.mark.ranks(backends=["gloo"])
on_two = pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)


@pytest.fixture
def of_size(request, _instep_pool):
    timeout = request.config.getoption("instep_ranks_timeout")
    return lambda size: Ranks("gloo", size, _instep_pool, timeout, request.module)


def weights(*values):
    model = nn.Linear(1, 4, bias=False)
    model.weight.data = torch.tensor(values).float()[:, None]
    return model


def save(objects, folder, **options):
    (checkpoint := Checkpoint(objects, folder, **options))(Engine(lambda engine, batch: None))
    checkpoint.wait()
    return checkpoint.last_checkpoint


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@on_gloo
def test_the_weights_1_2_3_4_come_back(ranks, tmp_path):
    def job(*values):
        model, trainer = root_only(weights(*values)), Engine(lambda engine, batch: None)
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True)
        trainer.run([0])
        return model.weight.full_tensor().flatten().tolist()

    ranks.run(job, 1, 2, 3, 4)
    assert ranks.run(job, 0, 0, 0, 0) == [[1, 2, 3, 4]] * ranks.size
    assert [path.is_dir() for path in tmp_path.iterdir()] == [True]


@pytest.mark.slow
@on_gloo
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulation": 3},
        {"accumulation": 3, "background": True},
        {"accumulation": 3, "sharded": False},
        {"optimizer": partial(torch.optim.RMSprop, momentum=0.5), "filename_pattern": "last.pt"},
    ],
    ids=lambda options: ",".join(options),
)
def test_a_resume_in_mid_epoch_has_the_same_bits(ranks, tmp_path, options):
    def job():
        first = training(tmp_path / "stopped", **options)
        run(first, stop_at=5 if "accumulation" in options else 1)
        second, undisturbed = (training(tmp_path / name, **options) for name in ("stopped", "undisturbed"))
        assert run(second, epochs=3) == run(undisturbed, epochs=3)
        assert first.seen + second.seen == undisturbed.seen

    ranks.run(job)
    assert ranks.warnings == [[]] * ranks.size


@pytest.mark.gloo
@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2), (3, 1), (1, 2)])
def test_another_world_size_gets_the_same_state_and_the_remaining_samples(of_size, tmp_path, before, after):
    def first():
        return run(job := training(tmp_path, accumulation=3), stop_at=4), job.seen

    def second():
        return state_on_resuming(job := training(tmp_path, accumulation=3)), job.seen

    saved, seen_before = zip(*of_size(before).run(first), strict=True)
    loaded, seen_after = zip(*of_size(after).run(second), strict=True)
    assert list(loaded) == [saved[0]] * after
    assert len(saved[0]) == 4 + 4 * 3
    by_sample = sorted(row for seen in seen_before + seen_after for batch in seen for row in batch)
    assert by_sample == sorted(samples(18).tensors[0].tolist() * 2)


def hybrid(model):
    return nested(model, square_mesh())


def both_kinds(model):
    return nested(tensor_parallel(model), square_mesh()["dp"])


@pytest.mark.parametrize("shard", [hybrid, tensor_parallel, both_kinds])
def test_a_mesh_of_two_dimensions(square, of_size, tmp_path, shard):
    def job(name, stop_at=None):
        # Tensor parallelism alone averages no gradients, so there all ranks take the same batches.
        group = local() if shard is tensor_parallel else square_mesh()["dp"]
        return run(training(tmp_path / name, shard, group=group), stop_at)

    saved = square.run(job, "stopped", 1)[0]
    assert of_size(3).run(lambda: state_on_resuming(training(copied(tmp_path / "stopped")))) == [saved] * 3
    assert square.run(job, "stopped") == square.run(job, "undisturbed")


def copied(folder):
    """All ranks call it."""
    if world().rank == 0:
        shutil.copytree(folder, folder.with_name("copy"))
    world().barrier()
    return folder.with_name("copy")


@pytest.mark.parametrize(
    "placements",
    [
        (Shard(0), Shard(1)),
        (Shard(1), Shard(1)),
        (Shard(0), Shard(0)),
        (Replicate(), Shard(1)),
        (Replicate(), Replicate()),
    ],
    ids=str,
)
def test_uneven_shards_load_in_any_other_placement(square, tmp_path, placements):
    values = torch.arange(15.0).reshape(5, 3)

    def job():
        path = save({"held": Holder(x=distribute_tensor(values, square_mesh(), placements))}, tmp_path)
        other = Holder(x=distribute_tensor(values * 0, square_mesh(), (Shard(1), Shard(0))))
        Checkpoint.load_objects({"held": other}, path)
        return whole(other.state), other.state["x"].placements

    assert square.run(job) == [({"x": values.tolist()}, (Shard(1), Shard(0)))] * 4
    Checkpoint.load_objects({"held": (plain := Holder())}, tmp_path / "held_0.pt")
    assert type(plain.state["x"]) is torch.Tensor and torch.equal(plain.state["x"], values)


@on_two
def test_a_pending_sum_is_saved_as_its_total(ranks, tmp_path):
    def job():
        term = DTensor.from_local(torch.tensor([world().rank + 1.0]), line_mesh(), [Partial()])
        Checkpoint.load_objects({"held": (held := Holder(x=term))}, save({"held": held}, tmp_path))
        return whole(held.state)

    assert ranks.run(job) == [{"x": [3]}] * 2


@on_two
def test_one_process_resumes_it_unsharded_and_ranks_resume_that_sharded(ranks, tmp_path):
    saved = ranks.run(lambda: run(training(tmp_path), stop_at=1))[0]
    alone, states = training(tmp_path, unsharded), []
    alone.trainer.add_event_handler(Checkpoint.RESUMED, lambda: states.append(whole_state(alone.objects)))
    saved_alone = run(alone, stop_at=3)
    assert states == [saved]
    assert [(path.name, path.is_file()) for path in tmp_path.iterdir()] == [("checkpoint_3.pt", True)]
    assert ranks.run(lambda: state_on_resuming(training(tmp_path))) == [saved_alone] * 2


@on_two
def test_load_objects_shards_a_file_of_plain_torch(ranks, tmp_path):
    torch.save(weights(1, 2, 3, 4).state_dict(), tmp_path / "plain.pt")

    def job():
        Checkpoint.load_objects({"model": (model := root_only(weights(0, 0, 0, 0)))}, tmp_path / "plain.pt")
        return model.weight.to_local().flatten().tolist()

    assert ranks.run(job) == [[1, 2], [3, 4]]


@on_two
def test_sharded_false_gathers_one_ordinary_file(ranks, tmp_path):
    saved = ranks.run(lambda: run(training(tmp_path, sharded=False)))[0]
    assert whole(torch.load(tmp_path / "checkpoint_6.pt", weights_only=True)) == saved


def test_sharded_true_makes_a_folder_on_any_backend(ranks, tmp_path):
    def job(epochs):
        trainer, model = counting_job()
        Checkpoint({"trainer": trainer, "model": model}, tmp_path, resume=True, sharded=True).attach(trainer)
        trainer.run(range(2), max_epochs=epochs)
        return len(trainer.seen), model.steps.item()

    assert ranks.run(lambda: [job(2), job(3)]) == [[(4, 4), (2, 6)]] * ranks.size
    assert [(path.name, path.is_dir()) for path in tmp_path.iterdir()] == [("checkpoint_6.pt", True)]


@on_two
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_load_reads_the_weights(ranks, of_size, tmp_path):
    saved = ranks.run(lambda: run(training(tmp_path / "run")))[0]
    ranks.run(lambda: save({"model": nested(network())}, tmp_path / "bare"))

    def job():
        dcp.load(
            state := {"model": nested(network()).state_dict()}, checkpoint_id=tmp_path / "run/checkpoint_6.pt"
        )
        return whole(state)

    assert of_size(3).run(job) == [{key: each for key, each in saved.items() if key.startswith("model")}] * 3
    state = {key: torch.zeros_like(each) for key, each in network().state_dict().items()}
    dcp.load(state, checkpoint_id=tmp_path / "bare/model_0.pt", no_dist=True)
    assert whole(state) == whole(network().state_dict())


@on_two
def test_the_best_are_kept_and_remembered(ranks, tmp_path):
    def job(*scores):
        model, trainer = root_only(weights(0, 0, 0, 0)), Engine(lambda engine, batch: batch)
        trainer.on(Events.ITERATION_STARTED)(lambda: model.weight.data.fill_(trainer.state.batch))
        best = Checkpoint({"model": model}, tmp_path, score_function=lambda e: e.state.output, n_saved=2)
        best.attach(trainer, event=Events.ITERATION_COMPLETED)
        trainer.run(scores)
        Checkpoint.load_objects({"model": model}, best.last_checkpoint)
        return model.weight.to_local().tolist()

    ranks.run(job, 5, 2, 1)
    assert ranks.run(job, 3, 7, 4) == [[[7], [7]]] * 2
    assert names_in(tmp_path) == ["model_5.pt", "model_7.pt"]


class Factored(torch.optim.Optimizer):
    """As Adafactor, it keeps a value for each row and for each column."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in (each for each in self.param_groups[0]["params"] if each.ndim == 2):
            state, signs = self.state[each], each.grad.sign()
            for name, dim in ("columns", 0), ("rows", 1):
                state[name] = signs.sum(dim, keepdim=True) + state.get(name, 0)
            each -= (signs * state["rows"] * state["columns"]).redistribute(placements=each.placements) / 64


@pytest.mark.slow
@on_two
@pytest.mark.parametrize("optimizer", [Factored, torch.optim.NAdam])
def test_optimizers_whose_state_is_not_shaped_like_adams(ranks, tmp_path, optimizer):
    def job(name, stop_at=None):
        return run(training(tmp_path / name, optimizer=optimizer), stop_at)

    ranks.run(job, "stopped", 2)
    assert ranks.run(job, "stopped") == ranks.run(job, "undisturbed")


@on_two
def test_an_object_of_ones_own_with_dtensors_and_a_state_for_each_rank(ranks, tmp_path):
    def job(factor):
        model, trainer = nested(network()), Engine(lambda engine, batch: None)
        average = Holder(
            weights=[each.detach() * factor for each in model.parameters()], n=factor * world().rank
        )
        Checkpoint({"trainer": trainer, "model": model, "average": average}, tmp_path, resume=True)
        trainer.run([0])
        return [each.to_local().tolist() for each in average.state["weights"]], average.state["n"]

    assert ranks.run(job, 2) == ranks.run(job, 0)


def tied():
    model = seeded(nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False)))
    model[1].weight = model[0].weight
    return model


@on_two
@pytest.mark.parametrize("options", [{}, {"background": True}, {"sharded": False}], ids=str)
def test_tied_shards_are_stored_once(ranks, tmp_path, options):
    path = ranks.run(lambda: save({"model": root_only(tied())}, tmp_path, **options))[0]
    assert sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file()) < 1.2 * 512 * 64 * 4
    (untied := copy.deepcopy(tied()))[1].weight = nn.Parameter(torch.zeros(512, 64))
    Checkpoint.load_objects({"model": untied}, path)
    assert torch.equal(untied[1].weight, tied()[0].weight)


@pytest.mark.parametrize("background", [False, True])
def test_tied_weights_on_a_gpu_are_stored_once(tmp_path, background):
    # There, each call of cpu() makes a new copy.
    with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
        path = save({"model": tied()}, tmp_path, background=background)
    state = torch.load(path, weights_only=True)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert path.stat().st_size < 1.2 * 512 * 64 * 4


@on_two
def test_a_model_that_is_left_gathered_saves_and_loads_its_shards(ranks, tmp_path):
    def job():
        model, other = root_only(weights(1, 2, 3, 4)), root_only(weights(0, 0, 0, 0))
        with torch.no_grad():
            model(torch.ones(1)), other(torch.ones(1))
            Checkpoint.load_objects({"model": other}, save({"model": model}, tmp_path))
            return other(torch.ones(1)).tolist()

    assert ranks.run(job) == [[1, 2, 3, 4]] * 2


@on_two
def test_a_resume_after_a_forward_pass_and_with_a_key_that_is_set_later(ranks, tmp_path):
    def job(name, stop_at=None):
        job = training(tmp_path / name)
        job.trainer.state_dict_user_keys.append("scale")
        job.trainer.on(Events.STARTED)(lambda: setattr(job.trainer.state, "scale", torch.ones(1)))
        probe = torch.no_grad()(lambda: job.model(torch.ones(3)))
        job.trainer.add_event_handler(Events.STARTED, probe)
        probe()
        return run(job, stop_at)

    ranks.run(job, "stopped", 2)
    assert ranks.run(job, "stopped") == ranks.run(job, "undisturbed")


@on_two
def test_a_model_on_the_meta_device_takes_its_shards_by_assignment(ranks, tmp_path):
    def job():
        path = save({"model": root_only(weights(1, 2, 3, 4))}, tmp_path)
        model = root_only(nn.Linear(1, 4, bias=False, device="meta"))
        Checkpoint.load_objects({"model": model}, path, assign=True)
        return model(torch.ones(1)).tolist()

    assert ranks.run(job) == [[1, 2, 3, 4]] * 2


@on_two
def test_a_model_of_another_shape_is_refused_and_left_as_it_is(ranks, tmp_path):
    def job():
        path, model = (
            save({"model": root_only(nn.Linear(1, 6, bias=False))}, tmp_path),
            root_only(weights(1, 2, 3, 4)),
        )
        return error_of(Checkpoint.load_objects, {"model": model}, path), whole(model.state_dict())

    for error, state in ranks.run(job):
        assert "size mismatch for weight" in error
        assert state == {"weight": [[1], [2], [3], [4]]}


@on_two
def test_a_file_with_one_ranks_shard_is_never_loaded(ranks, tmp_path):
    def job():
        model = root_only(weights(1, 2, 3, 4))
        if world().rank == 0:
            torch.save(model.state_dict(), tmp_path / "model_1.pt")
        world().barrier()
        error = error_of(Checkpoint.load_objects, {"model": model}, tmp_path / "model_1.pt")
        return error, model.weight.full_tensor().flatten().tolist()

    for error, values in ranks.run(job):
        assert "only one rank's shard of ['model']['weight']" in error
        assert values == [1, 2, 3, 4]


@on_two
def test_what_cannot_be_saved_whole_is_an_error_on_all_ranks(ranks, tmp_path):
    class Archiving(DiskSaver):
        def remove(self, filename):
            super().remove(filename)

    def job():
        model = nested(network())
        uneven = DTensor.from_local(
            torch.ones(1 + world().rank), line_mesh(), [Shard(0)], shape=(4,), stride=(1,)
        )
        return [
            error_of(partial(save, group=local()), {"model": model}, tmp_path),
            error_of(save, {"model": model}, lambda checkpoint, filename: None),
            error_of(save, {"model": model}, Archiving(tmp_path)),
            error_of(save, {"model": model if world().rank else network()}, tmp_path),
            error_of(save, {"held": Holder(x=uneven)}, tmp_path),
        ]

    for in_group, to_function, to_subclass, unlike, incomplete in ranks.run(job):
        assert "holds a part of it, and is not in the Checkpoint's group" in in_group
        assert "cannot go through function" in to_function and "sharded=False" in to_function
        assert "cannot go through Archiving" in to_subclass
        assert "must have the same DTensors" in unlike and "no DTensor" in unlike
        assert "its shape is [4], but the ranks' shards have 3 elements" in incomplete
    assert names_in(tmp_path) == []


def test_replicas_that_differ_get_a_warning(square, tmp_path):
    def job(is_alike):
        values = torch.full((2,), 1.0 if is_alike else world().rank)
        save({"held": Holder(x=DTensor.from_local(values, square_mesh()["tp"], [Shard(0)]))}, tmp_path)

    square.run(job, True)
    assert square.warnings == [[]] * 4
    square.run(job, False)
    assert "Only one is saved, so the others are lost" in str(square.warnings[0])


@on_two
def test_gradients_that_fsdp_holds_back_get_a_warning(ranks, tmp_path):
    def job():
        (job := training(tmp_path, accumulation=100)).model.set_requires_gradient_sync(False)
        run(job, stop_at=1)

    ranks.run(job)
    assert "gradients that fully_shard holds back" in str(ranks.warnings[0])


@pytest.mark.slow
@on_two
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_rank_holds_more_than_its_share(ranks, tmp_path):
    def job():
        save({"model": nested(network())}, tmp_path / "for the imports")
        with torch.device("meta"):
            model = fully_shard(nn.Linear(1 << 13, 1 << 14, bias=False), mesh=line_mesh())
        model.to_empty(device="cpu").weight.data.fill_(1)
        return (
            rise_in_memory(lambda: save({"model": model}, tmp_path)),
            rise_in_memory(lambda: Checkpoint.load_objects({"model": model}, tmp_path / "model_0.pt")),
        )

    share, buffer = 256, 100
    for in_save, in_load in ranks.run(job):
        assert in_save < buffer and in_load < share + buffer
