"""One metric of torchmetrics for each kind of state, on every backend."""

import io

import pytest
import torch
import torchmetrics
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score, MulticlassRecall
from torchmetrics.retrieval import RetrievalMAP

from instep.distributed import eval_loader, local, world
from instep.handlers import evaluate
from instep.metrics import from_torchmetrics

from helpers import error_of, exchanges_so_far, mine, on_device
from torchmetrics_cases import CLASSES, Draw, assert_same, batches_of, case, plain_result

KINDS = [
    "classification.MulticlassConfusionMatrix",
    "regression.R2Score",
    "aggregation.MaxMetric",
    "regression.CosineSimilarity",
    "regression.PearsonCorrCoef",
    "image.FrechetInceptionDistance",
    "image.InceptionScore",
    "text.WordErrorRate",
]
# The rank of each batch, in no order. With three ranks or more, one has none.
HOLDERS = (2, 0, 0, 2, 0)

pytestmark = pytest.mark.filterwarnings("ignore:.*InceptionScore")


def result_of(metric, batches):
    for batch in batches:
        metric.update(tuple(on_device(each) if torch.is_tensor(each) else each for each in batch))
    return metric.compute()


def collection():
    members = [MulticlassF1Score(CLASSES), MulticlassRecall(CLASSES), MulticlassAUROC(CLASSES)]
    return torchmetrics.MetricCollection(members, prefix="val/")


@pytest.mark.slow
def test_the_same_bits_whoever_holds_a_batch(ranks):
    def job():
        results = {}
        for name in KINDS:
            build, draw = case(name)
            # Its shuffle makes the order matter, so its batches are dealt in turn.
            holders = range(5) if "InceptionScore" in name else [min(h, world().size - 1) for h in HOLDERS]
            own = [
                b for b, h in zip(batches_of(draw), holders, strict=True) if h % world().size == world().rank
            ]
            results[name] = result_of(from_torchmetrics(build()), own)
        return results

    expected = {}
    for name in KINDS:
        build, draw = case(name)
        expected[name] = result_of(from_torchmetrics(build()), batches_of(draw))
    assert_same(ranks.run(job), [expected] * ranks.size)
    assert all("InceptionScore" in text for texts in ranks.warnings for text in texts)


def test_tied_scores_from_eval_loader_give_the_plain_result_without_a_warning(ranks):
    data = list(zip(*Draw(0, 60).queries(), strict=True))

    def job():
        metric = from_torchmetrics(RetrievalMAP())
        # With one batch left out, the ranks' turns no longer tell the order.
        for batch in eval_loader(data, batch_size=8):
            if not torch.equal(batch[0], batches[0][0]):
                metric.update(batch)
        return metric.compute()

    batches = list(eval_loader(data, batch_size=8, group=local()))
    expected = plain_result(RetrievalMAP(), batches[1:])
    assert abs(expected - plain_result(RetrievalMAP(), batches[:0:-1])) > 1e-3
    assert_same(ranks.run(job), [expected] * ranks.size)
    assert not any(ranks.warnings)


@pytest.mark.ranks(min_size=2)
def test_an_order_that_is_only_assumed_gets_a_warning(ranks):
    def job():
        return result_of(from_torchmetrics(torchmetrics.CatMetric()), batches[world().rank :: world().size])

    batches = [(torch.tensor([float(each)]),) for each in range(7)]
    with pytest.warns(RuntimeWarning, match="CatMetric depends on the order of its batches"):
        assert_same(ranks.run(job), [torch.arange(7.0)] * ranks.size)


@pytest.mark.ranks(min_size=2)
def test_a_collection_makes_one_exchange_and_no_sync_of_its_own(ranks):
    def job():
        def sync(*args, **kwargs):
            raise AssertionError("torchmetrics has synced")

        members = collection()
        for member in members.values():
            member.dist_sync_fn, member.distributed_available_fn = sync, lambda: True
        metric, before = from_torchmetrics(members), exchanges_so_far()
        result = result_of(metric, batches_of(Draw.multiclass)[world().rank :: world().size])
        return result, exchanges_so_far() - before, metric.num_samples

    expected = plain_result(collection(), batches_of(Draw.multiclass))
    for result, exchanges, samples in ranks.run(job):
        torch.testing.assert_close(result, expected)
        assert (exchanges, samples) == (1, 42)


@pytest.mark.parametrize("name", ["classification.MulticlassHingeLoss", "image.FrechetInceptionDistance"])
def test_a_metric_may_be_on_the_ranks_device(ranks, name):
    build, draw = case(name)
    batches = batches_of(draw, (16, 16))

    def job():
        metric = from_torchmetrics(build().to(world().device))
        return result_of(metric, batches[world().rank :: world().size])

    results = ranks.run(job)
    assert_same(results, [results[0]] * ranks.size)
    torch.testing.assert_close(results[0], plain_result(build(), batches))


def test_a_state_moves_between_world_sizes(ranks):
    batches = batches_of(Draw.multiclass)

    def job(state):
        (metric := from_torchmetrics(collection())).load_state_dict(state)
        result_of(metric, batches[1:4][world().rank :: world().size])
        torch.save(metric.state_dict(), file := io.BytesIO())
        return file.getvalue()

    result_of(first := from_torchmetrics(collection()), batches[:1])
    saved = ranks.run(job, first.state_dict())[-1]
    (last := from_torchmetrics(collection())).load_state_dict(
        torch.load(io.BytesIO(saved), weights_only=True)
    )
    assert_same(result_of(last, batches[4:]), result_of(from_torchmetrics(collection()), batches))


def test_wide_sums_give_all_ranks_one_value(ranks):
    width = 2**16 + 1
    batches = [Draw(seed, 2).pair(width) for seed in range(4)]

    def job():
        metric = from_torchmetrics(torchmetrics.MeanSquaredError(num_outputs=width))
        return result_of(metric, batches[world().rank :: world().size])

    results = ranks.run(job)
    assert_same(results, [results[0]] * ranks.size)
    torch.testing.assert_close(
        results[0], plain_result(torchmetrics.MeanSquaredError(num_outputs=width), batches)
    )


@pytest.mark.ranks(min_size=2)
def test_ranks_with_other_metrics_get_an_error(ranks):
    def job():
        others = MulticlassRecall(CLASSES), MulticlassF1Score(CLASSES, average="weighted")
        metrics = [from_torchmetrics(mine([other], MulticlassF1Score(CLASSES))) for other in others]
        return [error_of(result_of, metric, batches_of(Draw.multiclass)) for metric in metrics]

    for by_class, by_argument in ranks.run(job):
        assert by_class.startswith("MismatchError") and "MulticlassRecall" in by_class
        assert by_argument.startswith("MismatchError") and "weighted" in by_argument


@pytest.mark.ranks(min_size=2)
def test_a_bad_value_on_one_rank_ends_evaluate_on_all(ranks):
    def job():
        evaluator = Engine(lambda engine, batch: batch)
        from_torchmetrics(MulticlassF1Score(CLASSES)).attach(evaluator, "f1")
        bad = [(index % CLASSES, index) for index in range(CLASSES + 1)]
        error = error_of(evaluate, evaluator, eval_loader(bad, batch_size=CLASSES + 1))
        return error, evaluate(evaluator, eval_loader(bad[:-1], batch_size=1))["f1"]

    for error, score in ranks.run(job):
        assert "Detected more unique values in `target`" in error
        assert score == 1


def test_no_samples_on_any_rank(ranks):
    def job():
        with pytest.raises(NotComputableError):
            result_of(from_torchmetrics(torchmetrics.MeanSquaredError()), [(torch.zeros(0), torch.zeros(0))])

    ranks.run(job)
