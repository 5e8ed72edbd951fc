"""One rank writes, so a sharded state is refused and never saved in part."""

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import world
from instep.handlers import Checkpoint

from checkpoints import names_in
from helpers import error_of

pytestmark = pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)


def weights():
    model = torch.nn.Linear(1, 4, bias=False)
    model.weight.data = torch.tensor([[1.0], [2.0], [3.0], [4.0]])
    return model


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=init_device_mesh("cpu", (world().size,)))


def test_a_sharded_model_is_refused_when_the_checkpoint_is_built(ranks, tmp_path):
    for error in ranks.run(lambda: error_of(Checkpoint, {"model": shard(weights())}, tmp_path)):
        assert "to_save['model'] holds a DTensor. Save it with torch.distributed.checkpoint" in error


@pytest.mark.parametrize("key", ["model", "optimizer"])
def test_state_that_is_sharded_later_is_refused_at_the_save(ranks, tmp_path, key):
    def job():
        model, engine = weights(), Engine(lambda engine, batch: None)
        checkpoint = Checkpoint({"model": model}, tmp_path)
        optimizer = torch.optim.Adam(shard(model).parameters())
        if key == "optimizer":
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            checkpoint.to_save = {"optimizer": optimizer}
        return error_of(checkpoint, engine)

    assert all(f"to_save['{key}']" in error and "DTensor" in error for error in ranks.run(job))
    assert names_in(tmp_path) == []


def test_a_file_with_one_ranks_shard_is_never_loaded(ranks, tmp_path):
    def job():
        model = shard(weights())
        if world().rank == 0:
            torch.save(model.state_dict(), tmp_path / "model_1.pt")
        world().barrier()
        error = error_of(Checkpoint.load_objects, {"model": model}, tmp_path / "model_1.pt")
        return error, model.weight.full_tensor().flatten().tolist()

    for error, values in ranks.run(job):
        assert "only one rank's shard of ['model']['weight']" in error
        assert values == [1, 2, 3, 4]
