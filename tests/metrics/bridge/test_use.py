"""A metric of torchmetrics does what instep's own do."""

import copy
import io
import pickle
import sys
import threading

import numpy as np
import pytest
import torch
import torchmetrics
from ignite.engine import Engine, Events
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score, MulticlassPrecision, MulticlassRecall
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.retrieval import RetrievalMAP

from instep.distributed import eval_loader, launch, world
from instep.handlers import Checkpoint, EarlyStopping
from instep.metrics import (
    Bootstrap,
    BySlice,
    MeanAbsoluteError,
    MetricGroup,
    RunningAverage,
    from_torchmetrics,
)

from helpers import run_python
from torchmetrics_cases import CLASSES, Draw, Features, assert_same, batches_of, case, plain_result

pytestmark = pytest.mark.filterwarnings("error", "ignore:Metric `", "ignore::DeprecationWarning")


def result_of(metric, outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def attached(metric, outputs):
    engine = Engine(lambda engine, batch: batch)
    metric.attach(engine, "it")
    return engine.run(outputs).metrics


@pytest.mark.parametrize(
    "form",
    [
        lambda p, t, i: (p, t, i),
        lambda p, t, i: [p, t, i],
        lambda p, t, i: (p, t, {"indexes": i}),
        lambda p, t, i: {"y_pred": p, "y": t, "indexes": i, "loss": 0.5},
        lambda p, t, i: {"indexes": i, "target": t, "preds": p, "y": None},
        lambda p, t, i: (p.numpy(), t.tolist(), list(i)),
    ],
)
def test_forms_of_output(form):
    batches = batches_of(Draw.queries)
    expected, outputs = plain_result(RetrievalMAP(), batches), [form(*batch) for batch in batches]
    assert attached(from_torchmetrics(RetrievalMAP()), outputs) == {"it": expected.item()}
    assert attached(MetricGroup({"map": from_torchmetrics(RetrievalMAP())}), outputs)["map"] == expected


def test_single_arguments():
    outputs = [2.0, [1.0, 3.0], np.array([4.0]), torch.tensor(5.0), {"value": 6.0, "weight": 3.0}]
    assert result_of(from_torchmetrics(MeanMetric()), outputs) == 33 / 8


def test_real_as_a_keyword_and_a_transform():
    batches = batches_of(Draw.generated)
    metric = from_torchmetrics(FrechetInceptionDistance(Features()), lambda out: (out[0], {"real": out[1]}))
    expected = plain_result(FrechetInceptionDistance(Features()), batches)
    assert attached(metric, batches)["it"] == pytest.approx(expected.item())


@pytest.mark.parametrize("tasks", [("a", "b"), ("preds", "target")])
def test_a_task_without_samples_leaves_the_others_theirs(tasks):
    def batch(*errors):
        preds = dict(zip(tasks, map(torch.tensor, errors), strict=True))
        return preds, {task: torch.zeros_like(each) for task, each in preds.items()}

    metric = from_torchmetrics(torchmetrics.MultitaskWrapper({task: MeanSquaredError() for task in tasks}))
    result = result_of(metric, [batch([1.0], [1.0]), batch([], [3.0]), batch([7.0], [])])
    assert result == dict(zip(tasks, (25, 5), strict=True))


def test_a_bad_batch_raises_and_changes_nothing():
    metric = from_torchmetrics(MetricCollection([torchmetrics.R2Score(), torchmetrics.Accuracy("binary")]))
    expected = result_of(metric, batches_of(Draw.binary))
    with pytest.raises(RuntimeError, match="Detected the following values in `target`"):
        metric.update((torch.rand(3), torch.tensor([0, 1, 7])))
    with pytest.raises(ValueError, match=r"takes \['preds', 'target'\], but the output has the keys \['x'\]"):
        metric.update({"x": 1})
    assert_same(metric.compute(), expected)
    assert metric.num_samples == 42


def test_handlers_score_by_a_member_of_a_collection(tmp_path):
    trainer, evaluator = Engine(lambda engine, batch: None), Engine(lambda engine, batch: batch)
    from_torchmetrics(MetricCollection({"sum": SumMetric()}, prefix="val_")).attach(evaluator, "all")
    best = Checkpoint({"model": torch.nn.Identity()}, tmp_path, score_name="val_sum")
    evaluator.add_event_handler(Events.COMPLETED, best)
    evaluator.add_event_handler(Events.COMPLETED, EarlyStopping(2, "val_sum", trainer))
    scores = iter([1.0, 3.0, 2.0, 2.0, 9.0])
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([next(scores)]))
    assert trainer.run([0], max_epochs=5).epoch == 4
    assert "val_sum=3.0" in str(best.last_checkpoint)


def test_arithmetic_and_groups_with_insteps_own():
    error = from_torchmetrics(MeanSquaredError())
    group = MetricGroup({"root": error.sqrt(), "gap": error - MeanAbsoluteError(), "error": error})
    metrics = attached(group, [{"y_pred": torch.zeros(2), "y": torch.tensor([1.0, 7.0])}])
    assert (metrics["root"], metrics["gap"], metrics["error"]) == (5, 21, 25)


def test_a_running_average():
    assert attached(RunningAverage(from_torchmetrics(SumMetric()), alpha=0.5), [2.0, 4.0])["it"] == 3


@pytest.mark.parametrize("is_dict", [False, True])
def test_slices_get_all_arguments(is_dict):
    values, weights, sites = torch.tensor([1.0, 5.0, 2.0, 8.0]), torch.tensor([3.0, 1, 1, 2]), list("aabb")
    output = {"value": values, "weight": weights, "site": sites} if is_dict else (values, weights, sites)

    def job():
        metric = BySlice(from_torchmetrics(MeanMetric()), by="site" if is_dict else 2)
        result = result_of(metric, [output] * world().rank)
        loaded = BySlice(from_torchmetrics(MeanMetric()), by="site" if is_dict else 2)
        loaded.load_state_dict(metric.state_dict())
        return result, loaded.compute(), result.num_samples

    expected = {"a": 2, "b": 6}
    assert launch(job, backend="threads", nprocs=3) == [(expected, expected, {"a": 6, "b": 6})] * 3


def test_each_samples_result_but_no_interval():
    metric = from_torchmetrics(MeanSquaredError())
    assert metric.per_sample((torch.zeros(2), torch.tensor([1.0, 3.0]))).tolist() == [1, 9]
    with pytest.raises(TypeError, match="Bootstrap cannot take"):
        Bootstrap(metric)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
@pytest.mark.parametrize(
    "name", ["regression.PearsonCorrCoef", "classification.MulticlassF1Score", "aggregation.CatMetric"]
)
def test_copies_and_merges(name, duplicate):
    build, draw = case(name)
    batches, first, second = batches_of(draw), from_torchmetrics(build()), from_torchmetrics(build())
    before = result_of(first, batches[:2])
    twin = duplicate(first)
    twin.update(batches[2])
    second.update(batches[3])
    assert_same(result_of(twin.merge(second), batches[4:]), result_of(from_torchmetrics(build()), batches))
    assert_same(first.compute(), before)


@pytest.mark.parametrize("values", [[1e7 + each for each in range(9)], [1e30, *range(8)], [*range(8), 1e30]])
def test_values_that_change_places_are_not_taken_for_rounding(values):
    values = torch.tensor(values)
    assert_same(result_of(from_torchmetrics(torchmetrics.CatMetric()), values.split(1)), values)


@pytest.mark.parametrize("values", [(1.0, 2.0), (2.0, 1.0)])
def test_an_assumed_order_of_two_batches_gets_a_warning(values):
    def job():
        return result_of(from_torchmetrics(torchmetrics.CatMetric()), [values[world().rank]]).tolist()

    with pytest.warns(RuntimeWarning, match="order of its batches"):
        assert launch(job, backend="threads", nprocs=2) == [[*values]] * 2


def test_coarse_rounding_is_not_taken_for_a_need_of_order():
    def job():
        metric = from_torchmetrics(torchmetrics.NormalizedRootMeanSquaredError("std"))
        return result_of(metric, batches[world().rank :: world().size][::-1])

    batches = [(preds, target + 1000) for preds, target in batches_of(Draw.pair, [16] * 30)]
    assert_same(launch(job, backend="threads", nprocs=2), [job()] * 2)


@pytest.mark.parametrize("size", [2, 3])
def test_several_passes_and_slices_keep_the_data_sets_order(size):
    def job():
        metric = BySlice(from_torchmetrics(torchmetrics.CatMetric()), by=1)
        for values in range(6), range(6, 20):
            for batch in eval_loader([(float(each), each % 2) for each in values], batch_size=2):
                metric.update(batch)
        return {key: values.tolist() for key, values in metric.compute().items()}

    assert launch(job, backend="threads", nprocs=size) == [{k: [*range(k, 20, 2)] for k in (0, 1)}] * size


def test_slices_of_a_group_get_the_whole_dict():
    def group():
        return MetricGroup({"map": from_torchmetrics(RetrievalMAP()), "error": MeanAbsoluteError()})

    output = dict(zip(("y_pred", "y", "indexes"), Draw(0, 30).queries(), strict=True))
    sliced = attached(BySlice(group(), by=lambda _: ["all"] * 30), [output])
    assert sliced["it"] == {"all": attached(group(), [output])["it"]}


def test_loaded_batches_come_first():
    def job(values, state=None):
        metric = from_torchmetrics(torchmetrics.CatMetric())
        if state:
            metric.load_state_dict(state)
        for value in values[world().rank :: world().size]:
            metric.update(value)
        return metric.state_dict()

    state = launch(job, [0.0, 1.0, 2.0], backend="threads", nprocs=2)[0]
    state = launch(job, [3.0, 4.0, 5.0, 6.0], state, backend="threads", nprocs=3)[0]
    (metric := from_torchmetrics(torchmetrics.CatMetric())).load_state_dict(state)
    with pytest.warns(RuntimeWarning, match="order of its batches"):
        assert result_of(metric, [7.0]).tolist() == [*range(8)]


@pytest.mark.parametrize(
    ("saved", "loading", "text"),
    [
        (MulticlassF1Score(3), MulticlassRecall(3), "metric=MulticlassF1Score"),
        (MulticlassF1Score(3), MulticlassF1Score(3, ignore_index=0), "ignore_index=None"),
        (BinaryAUROC(thresholds=[0.1, 0.5]), BinaryAUROC(thresholds=[0.1, 0.6]), "thresholds="),
        (
            torchmetrics.image.PeakSignalNoiseRatio(1.0),
            torchmetrics.image.PeakSignalNoiseRatio(255.0),
            "states=",
        ),
    ],
)
def test_states_of_other_metrics_are_refused(saved, loading, text):
    with pytest.raises(ValueError, match=text):
        from_torchmetrics(loading).load_state_dict(from_torchmetrics(saved).state_dict())
    with pytest.raises(ValueError, match=text):
        from_torchmetrics(loading).merge(from_torchmetrics(saved))


def test_a_state_of_another_version_is_refused():
    state = from_torchmetrics(SumMetric()).state_dict()
    state["configuration"]["state version"] = "2"
    with pytest.raises(ValueError, match="state version=2"):
        from_torchmetrics(SumMetric()).load_state_dict(state)


def test_sums_are_exact_and_take_constant_memory():
    def saved_bytes():
        torch.save(metric.state_dict(), file := io.BytesIO())
        return file.tell()

    metric = from_torchmetrics(SumMetric())
    metric.update(2.0**60)
    before = saved_bytes()
    assert result_of(metric, [1.0] * 600 + [-(2.0**60)]) == 600
    assert saved_bytes() == before


def test_the_widest_exact_sum():
    class ByColumn(SumMetric):
        def update(self, value):
            self.sum_value = self.sum_value + value.sum(0)

    rows = [torch.full((1, 2**16), value) for value in (2.0**60, 1.0, -(2.0**60))]
    assert_same(result_of(from_torchmetrics(ByColumn()), rows), torch.ones(2**16))


def test_pearson_with_one_sample_in_each_batch():
    batches = batches_of(Draw.pair, [1] * 9)
    expected = plain_result(torchmetrics.PearsonCorrCoef(), batches)
    torch.testing.assert_close(
        result_of(from_torchmetrics(torchmetrics.PearsonCorrCoef()), batches), expected
    )


@pytest.mark.parametrize("name", ["regression.CosineSimilarity", "regression.PearsonCorrCoef"])
def test_inputs_may_be_overwritten(name):
    build, draw = case(name)
    metric = from_torchmetrics(build())
    for batch in batches_of(draw):
        metric.update(batch)
        for each in batch:
            each.zero_()
    assert_same(metric.compute(), result_of(from_torchmetrics(build()), batches_of(draw)))


@pytest.mark.parametrize(
    "name", ["regression.R2Score", "classification.BinaryAccuracy", "image.InceptionScore"]
)
def test_the_callers_modes_do_not_matter(name):
    build, draw = case(name)
    metric, generator = from_torchmetrics(build()), torch.get_rng_state()
    modes = [torch.inference_mode(), torch.enable_grad(), torch.autocast("cpu")] * 2
    for (first, *others), mode in zip(batches_of(draw), modes, strict=False):
        with mode:
            metric.update((first.requires_grad_(), *others))
    assert_same(metric.compute(), result_of(from_torchmetrics(build()), batches_of(draw)))
    assert torch.equal(generator, torch.get_rng_state())


def test_the_number_of_threads_does_not_matter():
    batch, before, results = Draw(0, 1_000_003).pair(), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(result_of(from_torchmetrics(torchmetrics.R2Score()), [batch]))
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


def test_the_users_object_stays_as_it_was_and_its_network_is_shared():
    network, calls = Features(), []
    metric = FrechetInceptionDistance(network)
    bridged, attributes = from_torchmetrics(metric), dict(vars(metric))
    network.register_forward_hook(lambda *_: calls.append(1))
    result_of(copy.copy(bridged), batches_of(Draw.generated))
    # The first batch is tried four more times.
    assert len(calls) == 5 + 4
    assert vars(metric).keys() == attributes.keys()
    assert all(vars(metric)[name] is each for name, each in attributes.items())
    assert not any(state.any() for state in metric.metric_state.values())


def test_samples_from_before_are_left_out_with_a_warning():
    (metric := torchmetrics.CatMetric()).update(5.0)
    with pytest.warns(UserWarning, match="has been updated already"):
        bridged = from_torchmetrics(metric)
    assert (result_of(bridged, [1.0]), metric.compute()) == (1, 5)


@pytest.mark.parametrize("compute_groups", [True, False, [["f1", "recall"]]])
def test_members_share_states_only_if_their_settings_agree(compute_groups):
    def build(groups):
        inner = MetricCollection({"precision": MulticlassPrecision(CLASSES)}, prefix="in_")
        members = {"f1": MulticlassF1Score(CLASSES), "recall": MulticlassRecall(CLASSES), "nested": inner}
        members["ignoring"] = MulticlassRecall(CLASSES, ignore_index=3)
        return MetricCollection(members, postfix="_val", compute_groups=groups)

    # The first batch has no 3, so torchmetrics would take "ignoring" for one of the others.
    batches = [(torch.tensor([0, 1, 2]), torch.tensor([0, 1, 1])), *batches_of(Draw.labels)]
    metric = from_torchmetrics(build(compute_groups))
    assert_same(result_of(metric, batches), plain_result(build(False), batches))
    holders = {key.partition(".")[0] for key in metric.state_dict()["content"]["tables"]}
    assert holders == {"count:Count", "f1", "ignoring"}


def test_threads_compute_detection_one_at_a_time(monkeypatch):
    """Its compute replaces sys.stdout. Masks need nothing of torchvision but its presence."""
    from torchmetrics.detection import helpers, mean_ap

    monkeypatch.setattr(mean_ap, "_TORCHVISION_AVAILABLE", True)
    monkeypatch.setitem(sys.modules, "torchvision.ops", type(sys)("ops"))
    sys.modules["torchvision.ops"].box_convert = None
    inside, calculate = threading.Lock(), helpers._calculate_map_with_coco

    def alone(*args):
        assert inside.acquire(blocking=False)
        try:
            return calculate(*args)
        finally:
            inside.release()

    def draw(draw):
        masks, labels = draw.floats(2, 8, 8) < 0.7, draw.ints(2, 2)
        noisy, scores = masks & (draw.floats(2, 8, 8) < 0.8), draw.floats(2)
        preds = [
            {"masks": m, "labels": k, "scores": s} for m, k, s in zip(noisy, labels, scores, strict=True)
        ]
        return preds, [{"masks": m, "labels": k} for m, k in zip(masks, labels, strict=True)]

    def job():
        metric = from_torchmetrics(mean_ap.MeanAveragePrecision(iou_type="segm"))
        return result_of(metric, batches[world().rank :: 3])

    monkeypatch.setattr(mean_ap, "_calculate_map_with_coco", alone)
    batches, stdout = batches_of(draw, (2, 1)), sys.stdout
    expected = plain_result(mean_ap.MeanAveragePrecision(iou_type="segm"), batches)
    torch.testing.assert_close(launch(job, backend="threads", nprocs=3), [expected] * 3)
    assert sys.stdout is stdout


@pytest.mark.slow
def test_torchmetrics_is_imported_when_used():
    program = """
import sys
from instep.metrics import from_torchmetrics
assert "torchmetrics" not in sys.modules
sys.modules["torchmetrics"] = None
try:
    from_torchmetrics(None)
except ModuleNotFoundError as error:
    print(error)
"""
    assert "Run: pip install torchmetrics" in run_python("-c", program)
