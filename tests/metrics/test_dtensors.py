"""A DTensor is one batch for all ranks of its mesh, and each of its samples counts once."""

import gc
from functools import partial
from itertools import product
from operator import itemgetter

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from instep import metrics
from instep.distributed import eval_loader, local, train_loader, world
from instep.metrics import Accuracy, Average, MeanAbsoluteError, Metric, MetricGroup, RunningAverage
from instep.metrics.metric import reinit__is_reduced, sync_all_reduce

from helpers import error_of, mine
from meshes import line_mesh, samples, square_mesh, square_of_ranks  # noqa: F401

pytestmark = [
    pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2),
    pytest.mark.filterwarnings("error"),
]

SCORES = torch.tensor([[4.0, 0, 2], [0, 6, 2], [8, 2, 0], [0, 2, 4], [2, 4, 0]])
LABELS = torch.tensor([0, 1, 2, 2, 0])
CONFUSION = [[1, 1, 0], [0, 1, 0], [1, 0, 1]]
PLACEMENTS = [Replicate(), Shard(0), Shard(1), Partial()]


def placed(tensor, mesh, *placements):
    whole = [Replicate() if each.is_partial() else each for each in placements]
    part = distribute_tensor(tensor, mesh, whole, src_data_rank=None).to_local()
    for axis, each in enumerate(placements):
        if each.is_partial():
            # No rank's term has the best score where the sum has it.
            part = part * mine_along(mesh, axis, [-1, 2])
    return DTensor.from_local(part, mesh, placements, shape=tensor.shape, stride=tensor.stride())


def mine_along(mesh, axis, values):
    return values[mesh.get_coordinate()[axis]]


def result_of(metric, output):
    metric.update(output)
    result = metric.compute()
    return result.tolist() if isinstance(result, torch.Tensor) else result, metric.num_samples


def test_any_placements_in_any_group(square):
    def job():
        mesh, results = square_mesh(), []
        for placements, group in product(
            product(PLACEMENTS, repeat=2), [None, mesh["dp"], mesh["tp"], local()]
        ):
            for labels in (LABELS, placed(LABELS, mesh, Replicate(), Shard(0))):
                output = placed(SCORES, mesh, *placements), labels
                results.append(result_of(metrics.ConfusionMatrix(3, group=group), output))
        return results

    assert square.run(job) == [[(CONFUSION, 5)] * 128] * 4


@pytest.mark.parametrize("rows", [5, 1])
def test_plain_targets_may_be_whole_or_the_ranks_own(ranks, rows):
    def job():
        scores, labels = placed(SCORES[:rows], line_mesh(), Shard(0)), LABELS[:rows]
        own = placed(labels, line_mesh(), Shard(0)).to_local()
        outputs = [(scores, labels), [scores, own], {"y_pred": scores, "y": labels.tolist()}]
        return [result_of(Accuracy(), output) for output in outputs]

    assert ranks.run(job) == [[(3 / 5 if rows == 5 else 1, rows)] * 3] * 2


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_metrics_of_each_kind(ranks, placement):
    def job():
        scores = placed(SCORES, line_mesh(), placement)
        row = placed(SCORES[0], line_mesh(), Shard(0) if placement.is_shard() else placement)
        both = MetricGroup({"all": Accuracy(), "own": Accuracy(group=local())})
        in_order = metrics.EpochMetric(lambda y_pred, y: sorted(y_pred[:, 0].tolist()))
        return {
            "loss": result_of(metrics.Loss(torch.nn.NLLLoss(reduction="none")), (scores, LABELS)),
            "rows": result_of(Average(), scores),
            "a vector is one sample": result_of(Average(), row),
            "accumulated": result_of(metrics.VariableAccumulation(lambda a, x: a + x.sum()), scores)[0][
                0
            ].item(),
            "epoch": result_of(in_order, (scores, LABELS)),
            "group": result_of(both, (scores, LABELS)),
            "lambda": result_of(Accuracy() * 5, (scores, LABELS)),
            "samples in a list": result_of(Accuracy(), ([row], [0])),
        }

    expected = {
        "loss": (-16 / 5, 5),
        "rows": ([14 / 5, 14 / 5, 8 / 5], 5),
        "a vector is one sample": ([4, 0, 2], 1),
        "accumulated": 36,
        "epoch": ([0, 0, 2, 4, 8], 5),
        "group": ({"all": 3 / 5, "own": 3 / 5}, 5),
        "lambda": (3, 5),
        "samples in a list": (1, 1),
    }
    assert ranks.run(job) == [expected] * 2


def test_a_loss_function_sees_the_whole_batch(ranks):
    def job():
        scores, padded = placed(SCORES, line_mesh(), Shard(0)), torch.tensor([0, 1, -100, -100, -100])
        two, own = placed(torch.tensor([1.0, 2.0]), line_mesh(), Shard(0)), torch.zeros(1)
        weighted = partial(metrics.Loss, lambda y_pred, y, weight=1: ((y_pred - y) * weight).mean())
        return (
            result_of(metrics.Loss(torch.nn.NLLLoss()), (scores, padded)),
            result_of(weighted(), (two, torch.zeros(2), {"weight": torch.tensor([2.0, 3.0])})),
            result_of(metrics.Loss(lambda y_pred, y: y_pred["x"].sum()), ({"x": two}, torch.zeros(2))),
            "has only this rank's 1" in error_of(weighted().update, (two, own)),
        )

    assert ranks.run(job) == [((-5, 5), (4, 2), (3, 2), True)] * 2


def test_a_running_average_of_a_partial_loss(ranks):
    def job():
        average = RunningAverage(output_transform=lambda loss: loss, alpha=0.5)
        for terms in ([1.0, 3.0], [2.0, 6.0]):
            loss = torch.tensor(mine(terms), requires_grad=True)
            average.update(DTensor.from_local(loss, line_mesh(), [Partial()]))
        return average.compute().item()

    assert ranks.run(job) == [6, 6]


def test_a_dtensor_among_the_extras_takes_no_samples_away(ranks):
    def job():
        loss = placed(torch.tensor(1.0), line_mesh(), Replicate())
        return result_of(MeanAbsoluteError(), {"y_pred": [0], "y": [mine([1, 3])], "loss": loss})

    assert ranks.run(job) == [(2, 2)] * 2


def test_what_cannot_count_once_is_an_error(square):
    def job():
        mesh, three = square_mesh(), dist.new_group([0, 1, 2])
        scores, labels = (
            placed(SCORES, mesh, Replicate(), Replicate()),
            placed(LABELS, mesh["tp"], Replicate()),
        )
        own_loss = metrics.Loss(lambda y_pred, y: scores.sum())
        return (
            error_of(Accuracy().update, (scores, labels)),
            error_of(own_loss.update, (SCORES, LABELS)),
            world().rank < 3 and error_of(Accuracy(group=three).update, (scores, LABELS)),
        )

    for two_meshes, own_loss, odd_group in square.run(job)[:3]:
        assert "must be on one mesh" in two_meshes
        assert "The result of loss_fn is a DTensor" in own_loss
        assert "full_tensor()" in own_loss
        assert "ranks 0-2, has only a part of a dimension" in odd_group


class Rows(Metric):
    @reinit__is_reduced
    def reset(self):
        self.rows = 0

    @reinit__is_reduced
    def update(self, output):
        self.rows += len(output[0])

    @sync_all_reduce("rows")
    def compute(self):
        return self.rows


class Accumulated(metrics.VariableAccumulation):
    def __init__(self, group):
        super().__init__(lambda total, x: total + x.sum(), group=group)

    def update(self, output):
        super().update(output[0])


def test_an_update_of_ones_own_is_told_of_a_dtensor_that_would_count_twice(ranks):
    def job(group):
        return result_of(Rows(group=group), (placed(SCORES, line_mesh(), Replicate()), LABELS))[0]

    assert ranks.run(job, local()) == [5, 5]
    with pytest.warns(UserWarning, match="Rows.update is given a DTensor.*full_tensor"):
        ranks.run(job, None)


@pytest.mark.parametrize("kind", [MeanAbsoluteError, Rows, Accumulated])
@pytest.mark.parametrize("loader_of", [eval_loader, train_loader])
def test_a_loader_on_a_smaller_group_than_the_metrics_is_noticed(square, kind, loader_of):
    def job(metric_on, columns):
        mesh = square_mesh()
        metric = kind(group=metric_on and mesh[metric_on])
        for x, y in loader_of(samples(19), 4, group=mesh["dp"]):
            metric.update((x[:, mine(columns)], y[:, mine(columns)]))
        metric.compute()

    square.run(job, "dp", [0] * 4)
    # Each rank scores its own part of the same batch.
    square.run(job, None, [0, 1, 0, 1])
    with pytest.warns(UserWarning, match=r'counts each sample 2 times.*group=mesh\["dp"\]'):
        square.run(job, None, [0] * 4)


def test_a_running_average_needs_no_group(square):
    def job():
        average = RunningAverage(output_transform=lambda loss: loss, alpha=0.5)
        for batch in eval_loader([1.0, 3.0, 5.0, 7.0], 1, group=square_mesh()["dp"]):
            average.update(batch[0])
        return average.compute().item()

    assert square.run(job) == [4] * 4


def test_nor_does_one_of_a_metric_in_ignites_style(ranks):
    def job():
        RunningAverage(Rows()).attach(trainer := Engine(lambda engine, batch: batch), "rows")
        return trainer.run(train_loader(samples(8), 2, group=local())).metrics["rows"]

    assert ranks.run(job) == [4, 4]


def test_metrics_of_one_line_are_told_apart_whenever_ranks_drop_their_meshes(square):
    def job():
        kept, found = [], []
        for _ in range(2):
            kept.append(MeanAbsoluteError(group=square_mesh()["dp"]))
            found.append(result_of(kept[-1], ([0], [mine([1, 1, 3, 3])])))
            if world().rank < 2:
                kept.clear()
                gc.collect()
        return found

    assert square.run(job) == [[(2, 2)] * 2] * 4


def test_a_mesh_that_is_no_group_is_an_error(square):
    def job():
        first_two = DeviceMesh("cpu", [0, 1])
        return [error_of(len, eval_loader(samples(4), 1, group=mesh)) for mesh in (square_mesh(), first_two)]

    errors = square.run(job)
    assert all(
        "a mesh of one dimension, but this has 2" in each and "mesh['dp']" in each for each, _ in errors
    )
    assert [each for _, each in errors[1:3]] == [
        None,
        "ValueError: Rank 2 is not in the mesh that it was given",
    ]


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
def test_a_wrappers_columns_follow_the_rows(placement, ranks):
    def job():
        output = {"site": list("ababa"), "weight": torch.tensor([1, 2, 3, 4, 5]), "labels": LABELS}
        output["logits"], pick = placed(SCORES, line_mesh(), placement), itemgetter("logits", "labels")
        gathering = Accuracy(lambda output: (output["logits"].full_tensor(), LABELS), group=local())
        loss = metrics.Loss(lambda scores, y: (scores.argmax(1) == y).double().mean(), pick)
        inner = metrics.Weighted(Accuracy(pick), "weight"), gathering, loss
        results = [result_of(metrics.BySlice(each, "site"), output) for each in inner]
        return results, error_of(Accuracy(pick).per_sample, output)

    for results, error in ranks.run(job):
        assert results == [({"a": 1 / 9, "b": 1}, 5), ({"a": 1 / 3, "b": 1}, 5), ({"a": 1 / 3, "b": 1}, 5)]
        assert error.startswith("TypeError: per_sample does not communicate")
