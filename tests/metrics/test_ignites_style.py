"""Metrics that are written as for ignite, with reset, update and compute, on our base."""

import copy
import io
import math
from collections import Counter, defaultdict, deque

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, Events

import instep.metrics
from instep.distributed import launch, local, world
from instep.handlers import Checkpoint, DiskSaver
from instep.metrics import Accuracy, MeanAbsoluteError, MetricGroup, RunningAverage
from instep.metrics.metric import Metric, reinit__is_reduced, sync_all_reduce
from instep.testing import check_metric

from custom_metrics import MeanError, mean_error_on
from helpers import error_of, exchanges_so_far, on_device

pytestmark = pytest.mark.filterwarnings("error")


def errors(*values):
    return on_device([0.0] * len(values)), on_device(values, torch.float32)


def own_errors():
    """Rank r has r + 1 errors of r + 1."""
    return errors(*[world().rank + 1] * (world().rank + 1))


def mean_of_own_errors(size):
    return (2 * size + 1) / 3


def fed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric


def attached(metric, *outputs):
    engine = Engine(lambda _, output: output)
    metric.attach(engine, "result")
    return engine.run(outputs).metrics["result"]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def loaded(metric, state):
    metric.load_state_dict(through_a_file(state))
    return metric


def on_threads(size, job):
    return launch(job, backend="threads", nprocs=size)


class Summary(Metric):
    """Has every operation, on numbers and on tensors. A rank without samples has only numbers."""

    _state_dict_all_req_keys = ("total", "count", "low", "high", "product")

    @reinit__is_reduced
    def reset(self):
        self.total, self.count, self.low, self.high, self.product = 0, 0, math.inf, -math.inf, 1

    @reinit__is_reduced
    def update(self, output):
        self.total += output.sum(0)
        self.count += len(output)
        self.low = min(self.low, output.min().item())
        self.high = output.amax(0).maximum(torch.as_tensor(self.high, device=output.device))
        self.product *= output.prod(0)

    @sync_all_reduce("total", "count:SUM", "low:MIN", "high:MAX", "product:PRODUCT")
    def compute(self):
        return self.total.tolist(), self.count, self.low, self.high.tolist(), self.product.tolist()


def test_every_operation_in_one_exchange_and_the_attributes_are_put_back(ranks):
    def job():
        metric, rank = Summary(), world().rank
        if rank or world().size == 1:
            metric.update(on_device([[rank + 1.0, -2.0]]))
        before, own = exchanges_so_far(), dict(vars(metric))
        results = metric.compute(), metric.compute()
        assert all(vars(metric)[name] is value for name, value in own.items())
        return results, exchanges_so_far() - before

    values = range(2, ranks.size + 1) or [1]
    n = len(values)
    expected = [sum(values), -2 * n], n, -2, [max(values), -2], [math.prod(values), (-2) ** n]
    assert ranks.run(job) == [((expected, expected), 2 * (ranks.size > 1))] * ranks.size


@pytest.mark.parametrize(
    ("make", "output", "expected"),
    [
        (MeanError, (torch.zeros(12), torch.arange(12.0)), 5.5),
        (lambda: 2 * MeanError() - MeanAbsoluteError(), (torch.zeros(12), torch.arange(12.0)), 5.5),
        (Summary, torch.tensor([[1.0], [2.0], [-1.0], [3.0], [2.0], [1.0]]), ([8], 6, -1, [3], [-12])),
    ],
    ids=["mean", "arithmetic", "summary"],
)
def test_passes_check_metric_where_nothing_is_rounded(ranks, make, output, expected):
    check_metric(make, output, expected=expected, ranks=ranks)


def test_state_on_the_ranks_device(ranks):
    def job():
        metric = fed(MeanError(device=world().device), own_errors())
        resumed = fed(loaded(MeanError(device=world().device), metric.state_dict()), own_errors())
        return resumed.compute(), resumed._rows, resumed._sum.device.type == world().device.type

    assert ranks.run(job) == [(mean_of_own_errors(ranks.size), 2 * r + 2, True) for r in range(ranks.size)]


def test_an_error_in_compute_puts_the_attributes_back(ranks):
    class Fails(MeanError):
        @sync_all_reduce("_rows")
        def fail(self):
            raise KeyError(self._rows)

    def job():
        metric = Fails()
        empty = error_of(metric.compute)
        return empty, error_of(fed(metric, own_errors()).fail), metric._rows, metric.compute()

    rows, mean = sum(range(ranks.size + 1)), mean_of_own_errors(ranks.size)
    empty = "NotComputableError: MeanError has no rows"
    assert ranks.run(job) == [(empty, f"KeyError: {rows}", r + 1, mean) for r in range(ranks.size)]


def test_decorated_methods_may_call_each_other(ranks):
    class Nested(MeanError):
        @sync_all_reduce("_rows:MAX")
        def most_rows(self):
            return self._rows

        @sync_all_reduce("_rows")
        def compute(self):
            return super().compute(), self.most_rows(), self._rows

    expected = mean_of_own_errors(ranks.size), ranks.size, sum(range(ranks.size + 1))
    assert ranks.run(lambda: fed(Nested(), own_errors()).compute()) == [expected] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda metric: delattr(metric, "_rows"), "has no attribute '_rows'"),
        (lambda metric: setattr(metric, "_rows", [1]), "takes numbers and tensors, but _rows is a"),
        (lambda metric: setattr(metric, "_sum", torch.ones(3)), "Cannot reduce _sum"),
    ],
    ids=["missing", "list", "shape"],
)
def test_a_bad_attribute_on_one_rank_is_an_error_on_all(ranks, spoil, message):
    def job():
        metric = fed(MeanError(), own_errors())
        metric._sum = torch.ones(2)
        if world().rank == 1:
            spoil(metric)
        return error_of(metric.compute), world().all_reduce(1)

    for error, still_in_step in ranks.run(job):
        assert message in error
        assert still_in_step == ranks.size


def test_misused_decorators():
    with pytest.raises(ValueError, match="takes the operations"):
        sync_all_reduce("_sum:MEAN")(lambda self: None)(MeanError())
    with pytest.raises(RuntimeError, match="for the methods of a Metric"):
        sync_all_reduce("_sum")(lambda self: None)(object())


def test_group_local_and_the_decorators_on_ignites_base(ranks):
    class Rows(ignite.metrics.Metric):
        reset = update = lambda *_: None

        def __init__(self):
            self.rows, self._device = world().rank, "cpu"

        @sync_all_reduce("rows")
        def compute(self):
            return self.rows

    def job():
        own = fed(Summary(group=local()), on_device([[world().rank + 0.0]]))
        return own.compute()[0], Rows().compute()

    assert ranks.run(job) == [([rank], sum(range(ranks.size))) for rank in range(ranks.size)]


def test_a_cached_result_is_forgotten_whenever_the_samples_change():
    class Cached(MeanError):
        _result = None

        def compute(self):
            self._result = self._result or super().compute()
            return self._result

    metric = fed(Cached(), errors(1))
    assert metric.compute() == 1
    assert fed(metric, errors(3)).compute() == 2
    assert metric.merge(fed(Cached(), errors(5))).compute() == 3
    assert loaded(metric, fed(Cached(), errors(7)).state_dict()).compute() == 7


def test_in_groups_arithmetic_and_running_averages(ranks):
    def job():
        mean = MeanError()
        members = {
            "mean": mean,
            "twice": 2 * mean,
            "ours": MeanAbsoluteError(),
            "ra": RunningAverage(MeanError()),
        }
        steps = RunningAverage(MeanError(), alpha=0.5)
        return attached(MetricGroup(members), own_errors()), attached(steps, own_errors(), errors(1))

    mean = mean_of_own_errors(ranks.size)
    expected = {"mean": mean, "twice": 2 * mean, "ours": mean, "ra": mean}, mean / 2 + 0.5
    assert ranks.run(job) == [expected] * ranks.size


def test_its_own_count_is_not_taken_for_that_of_all_ranks():
    member = MeanError()
    member.num_samples = 99
    group = fed(MetricGroup({"theirs": member, "ours": MeanAbsoluteError()}), errors(1, 2))
    group.compute()
    assert group.num_samples == 2


@pytest.mark.parametrize("package", [ignite, instep])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m, metric: metric,
        lambda m, metric: metric + 0,
        lambda m, metric: m.MetricGroup({"a": metric, "b": m.MeanAbsoluteError()}),
        lambda m, metric: m.MetricGroup({"a": m.MetricGroup({"c": metric})}),
    ],
    ids=["alone", "arithmetic", "group", "groups"],
)
def test_lists_of_samples_arrive_one_by_one_as_in_ignite(package, wrap):
    output = [torch.tensor(1.0), torch.tensor(2.0)], [2, 5]
    expected = attached(wrap(ignite.metrics, mean_error_on("ignite")()), output)
    assert attached(wrap(instep.metrics, mean_error_on(package.__name__)()), output) == expected


def test_a_decorated_update_over_one_of_ours_gets_tensors():
    class Rounded(Accuracy):
        @reinit__is_reduced
        def update(self, output):
            super().update((output[0].round(), output[1]))

    assert attached(Rounded(), ([torch.tensor(0.9), torch.tensor(0.2)], [1, 1])) == 0.5


@pytest.mark.parametrize("base", [MeanError, MeanAbsoluteError])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: m + 1,
        RunningAverage,
        lambda m: MetricGroup({"a": m}),
        lambda m: MetricGroup({"a": -m}),
    ],
    ids=["alone", "arithmetic", "running", "group", "both"],
)
def test_an_attached_update_keeps_no_graph(base, wrap):
    class Keeps(base):
        def update(self, output):
            self.kept = output[0] * 2
            super().update(output)

    attached(wrap(metric := Keeps()), (torch.ones(2, requires_grad=True), torch.ones(2)))
    assert not metric.kept.requires_grad


def test_the_update_of_a_composites_subclass_runs_and_keeps_no_graph():
    modes = []

    class Group(MetricGroup):
        def update(self, output):
            modes.append(torch.is_grad_enabled())
            super().update(output)

    class Running(RunningAverage):
        def update(self, output):
            modes.append(torch.is_grad_enabled())
            super().update(output)

    member = MeanAbsoluteError(lambda output: output["pair"])
    assert attached(Group({"mae": member}), {"pair": errors(2)}) == {"mae": 2}
    assert attached(Running(output_transform=lambda output: output[0], alpha=0.5), [1.0], [3.0]) == 2
    assert attached(Running(MeanAbsoluteError(), alpha=0.5), errors(1), errors(3)) == 2
    assert modes == [False] * 5


def test_a_subclass_need_not_call_the_constructor():
    class Bare(Summary):
        def __init__(self):
            self.reset()

    assert loaded(Bare(), fed(Bare(), torch.ones(2, 1)).state_dict()).compute()[1] == 2


def test_an_attribute_that_would_replace_the_group_is_refused():
    class ByGroup(Summary):
        def __init__(self):
            self._group = "women"
            super().__init__()

    with pytest.raises(TypeError, match="sets _group"):
        ByGroup()


@pytest.mark.parametrize("saved_on", [1, 2, 4])
def test_a_state_loads_at_any_world_size(ranks, saved_on):
    def make():
        return MetricGroup({"a": MeanError(), "b": 2 * MeanError()})

    state = on_threads(saved_on, lambda: fed(make(), own_errors()).state_dict())[-1]
    values = [r + 1 for size in (saved_on, ranks.size) for r in range(size) for _ in range(r + 1)]
    mean = sum(values) / len(values)
    results = ranks.run(lambda: fed(loaded(make(), state), own_errors()).compute())
    assert results == [{"a": mean, "b": 2 * mean}] * ranks.size


class Seen(Accuracy):
    """Lists the attributes of ignite's class, and some of its own. One is set only by an update."""

    _state_dict_all_req_keys = ("_num_correct", "_num_examples", "sizes", "recent", "kinds", "last")
    last = None

    def reset(self):
        super().reset()
        self.sizes, self.recent, self.kinds = Counter(), deque(maxlen=1), set()

    def update(self, output):
        super().update(output)
        self.sizes[len(output[1])] += 1
        self.recent.append(output[1])
        self.kinds.add("binary")
        self.last = len(output[1])


def test_a_subclass_of_ours_gets_each_ranks_own_attributes_back(ranks):
    def job():
        metric, rank = Seen(), world().rank
        if rank < 2:
            metric.update((on_device([1] * (rank + 1)), on_device([1 - rank] * (rank + 1))))
        twin = loaded(Seen(), metric.state_dict())
        assert (type(twin.sizes), twin.recent.maxlen, type(twin.kinds)) == (Counter, 1, set)
        return twin.compute(), twin.sizes, [each.tolist() for each in twin.recent], twin.last

    accuracy = 1 if ranks.size == 1 else 1 / 3
    expected = [
        (accuracy, {1: 1}, [[1]], 1),
        (accuracy, {2: 1}, [[0, 0]], 2),
        *[(accuracy, {}, [], None)] * 3,
    ]
    assert ranks.run(job) == expected[: ranks.size]


def test_an_attribute_that_nothing_combines_is_told_of_at_another_world_size():
    unlike = on_threads(
        2, lambda: fed(Seen(), ([1] * (world().rank + 1), [1] * (world().rank + 1))).state_dict()
    )[0]
    metric = fed(Seen(), ([1], [1]))
    with pytest.raises(ValueError, match="saved on 2 ranks and is loaded on 1, and no sync_all_reduce"):
        metric.load_state_dict(unlike)
    assert metric.compute() == 1
    with pytest.warns(UserWarning, match="wrong if it adds up"):
        metric.load_state_dict(on_threads(2, lambda: fed(Seen(), ([1], [1])).state_dict())[0])


def test_a_state_from_before_the_attribute_loads_with_a_warning():
    state = fed(Seen(), ([1], [1])).state_dict()
    del state["attributes"]
    with pytest.warns(UserWarning, match=r"lacks \['sizes', 'recent', 'kinds'\]"):
        assert loaded(Seen(), state).compute() == 1


class BySite(Metric):
    _state_dict_all_req_keys = ("sites",)
    ignored_arguments = ("known",)

    def __init__(self, *known):
        self.sites = defaultdict(MeanAbsoluteError, {site: MeanAbsoluteError().named(site) for site in known})
        super().__init__()

    def reset(self):
        for metric in self.sites.values():
            metric.reset()

    def update(self, output):
        self.sites[output[0]].update(output[1])

    def compute(self):
        return {site: self.sites[site].compute() for site in sorted(self.sites)}


def test_metrics_among_the_attributes_save_and_merge_themselves(ranks):
    def job():
        metric = fed(BySite(*("BA" if world().rank else "AB")), ("A", own_errors()), ("B", errors(7)))
        twin = loaded(BySite("A", "B"), metric.state_dict())
        return twin.compute(), twin.merge(fed(BySite("A", "B"), ("B", errors(1)))).compute()["B"]

    assert ranks.run(job) == [({"A": mean_of_own_errors(ranks.size), "B": 7}, 4)] * ranks.size


def test_saved_metrics_that_have_no_place_are_never_dropped():
    with pytest.raises(ValueError, match=r"had metrics at .*'A'.*, but this has them at \[\]"):
        BySite().load_state_dict(fed(BySite(), ("A", errors(1))).state_dict())


@pytest.mark.parametrize("is_listed", [True, False], ids=["in to_save", "unasked"])
def test_checkpoint_resumes_it_in_the_middle_of_an_epoch(ranks, tmp_path, is_listed):
    def run(stop_at):
        trainer = Engine(lambda _, step: errors(step * (world().rank + 1)))
        (metric := MeanError()).attach(trainer, "mean")
        to_save = {"trainer": trainer} | ({"mean": metric} if is_listed else {})
        checkpoint = Checkpoint(to_save, DiskSaver(tmp_path, require_empty=False), resume=True)
        checkpoint.attach(trainer, event=Events.ITERATION_COMPLETED(every=2))
        steps = []
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: steps.append(trainer.state.iteration))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=stop_at), lambda: 1 / 0)
        return error_of(trainer.run, [1, 2, 3, 6]) or (trainer.state.metrics["mean"], steps)

    assert all("ZeroDivisionError" in error for error in ranks.run(run, 4))
    assert ranks.run(run, 99) == [(3 * (ranks.size + 1) / 2, [3, 4])] * ranks.size


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_is_independent(duplicate):
    twin = duplicate(metric := fed(MeanError(), errors(1)))
    assert (fed(twin, errors(3)).compute(), metric.compute()) == (2, 1)


def test_ignites_own_decorator_works_on_our_base(ranks):
    class Total(Metric):
        def reset(self):
            self.total = 0

        def update(self, output):
            self.total += output

        @ignite.metrics.metric.sync_all_reduce("total")
        def compute(self):
            return self.total

    def job():
        together, alone = Total(), Total(group=local())
        for metric in (together, alone):
            metric.update(world().rank + 1)
        return together.compute(), alone.compute()

    assert ranks.run(job) == [(sum(range(ranks.size + 1)), rank + 1) for rank in range(ranks.size)]


def test_a_subclass_may_reduce_the_attributes_of_one_of_ours(ranks):
    class Accumulation(instep.metrics.VariableAccumulation):
        @sync_all_reduce("accumulator", "num_examples")
        def compute(self):
            return self.num_examples, super().compute()[0].item()

    class Hits(instep.metrics.ConfusionMatrix):
        @sync_all_reduce("confusion_matrix")
        def compute(self):
            return self.confusion_matrix.trace().item()

    def job():
        accumulation, hits = Accumulation(torch.add), Hits(2)
        accumulation.update(world().rank)
        hits.update((torch.eye(2), torch.tensor([0, world().rank % 2])))
        return accumulation.compute(), hits.compute(), hits.compute()

    hits = ranks.size + ranks.size // 2
    assert ranks.run(job) == [((ranks.size, sum(range(ranks.size))), hits, hits)] * ranks.size


def test_samples_that_nothing_declares_are_not_dropped_by_a_merge():
    class Mean(Metric):
        def reset(self):
            self.count, self.values = 0, []

        def update(self, output):
            self.count, self.values = self.count + 1, [*self.values, output]

        @sync_all_reduce("count")
        def compute(self):
            return sum(self.values) / self.count

    first, second = Mean(), Mean()
    first.update(1)
    second.update(3)
    with pytest.raises(TypeError, match="cannot merge values"):
        first.merge(second)
    assert first.compute() == 1
