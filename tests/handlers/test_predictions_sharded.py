"""`Predictions` of sharded models, and of DTensors."""

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from instep.distributed import eval_loader
from instep.handlers import Predictions, evaluate

from helpers import error_of
from meshes import (
    line_mesh,
    nested,
    network,
    samples,
    square_mesh,
    square_of_ranks,  # noqa: F401
    tensor_parallel,
)

pytestmark = [pytest.mark.ranks(backends=["gloo"], min_size=2), pytest.mark.filterwarnings("error")]
COLUMNS = {"y_pred": 0, "y": 1}


def expected(count):
    x, y = samples(count)[:]
    return {"index": [*range(count)], "y_pred": network()(x).tolist(), "y": y.tolist()}


def plain(table):
    return {name: np.array(values).tolist() for name, values in table.items()}


def evaluated(model, loader, wrap=lambda y_pred: y_pred, group=None):
    evaluator = Engine(torch.no_grad()(lambda _, batch: (wrap(model(batch[0])), batch[1])))
    (predictions := Predictions(COLUMNS, group=group)).attach(evaluator)
    evaluate(evaluator, loader, model=model)
    return plain(predictions.table)


@pytest.mark.parametrize("count", [1, 7])
def test_repeated_batches_are_not_seen_by_a_handler_or_inside_the_step(ranks, count):
    def job():
        model, by_hand = nested(network()), Predictions(COLUMNS)
        evaluator = Engine(torch.no_grad()(lambda _, batch: by_hand.update((model(batch[0]), batch[1]))))
        evaluate(evaluator, loader := eval_loader(samples(count), 3), model=model)
        return plain(by_hand.compute()), evaluated(model, loader)

    assert ranks.run(job) == [(expected(count), expected(count))] * ranks.size


def test_each_ranks_own_batch_as_a_shard(ranks):
    def job(placement):
        mesh, loader = line_mesh(), eval_loader(samples(13), 2)
        return evaluated(nested(network()), loader, lambda y: DTensor.from_local(y, mesh, [placement]))

    assert ranks.run(job, Shard(0)) == [expected(13)] * ranks.size
    assert all("the data has run out" in error for error in ranks.run(error_of, job, Partial()))


@pytest.mark.parametrize("layout", [Replicate(), Shard(0), Shard(1), Partial()], ids=str)
@pytest.mark.parametrize("on_all_ranks", [False, True], ids=["dp", "world"])
def test_tensor_parallel_outputs_give_each_sample_once(square, layout, on_all_ranks):
    def job():
        def in_layout(y_pred):
            if layout.is_partial():
                return DTensor.from_local(y_pred.to_local() / 2, y_pred.device_mesh, [layout])
            return y_pred.redistribute(placements=[layout])

        model, dp = tensor_parallel(network(), use_local_output=False), square_mesh()["dp"]
        return evaluated(model, eval_loader(samples(7), 3, group=dp), in_layout, None if on_all_ranks else dp)

    assert square.run(job) == [expected(7)] * 4
