"""Subclasses that write `terms`: with their own statistics, and with state that `terms` reads."""

from fractions import Fraction

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.metrics import Metric, MetricGroup, VariableAccumulation
from instep.metrics.statistics import Count, Histogram, Invalid, Max, Samples, Sum
from instep.metrics.statistics.base import Gathered
from instep.testing import check_metric

from helpers import error_of, on_device

OUTPUT = torch.zeros(6), torch.tensor([1.0, -2.0, 3.0, 0.0, 2.0, 2.0])


class SumOfSquares(Sum):
    def __init__(self, terms):
        super().__init__(terms * terms)


class Halved(SumOfSquares):
    @staticmethod
    def value(merged):
        return Sum.value(merged) / 2


class Positives(Count):
    def __init__(self, terms):
        super().__init__(terms > 0)


class Signs(Histogram):
    def __init__(self, terms):
        super().__init__(terms.sign() + 1, 3)


class Largest(Max):
    pass


class Median(Samples):
    @staticmethod
    def value(merged):
        return Samples.value(merged)[0].median().item()


class Distinct(Gathered):
    def __init__(self, terms):
        self.terms = set(terms.tolist())

    def add_to(self, state):
        return self.terms | (state or set())

    export = staticmethod(sorted)
    value = staticmethod(len)

    @staticmethod
    def merge(parts):
        return sorted(set().union(*parts))


class Subclassed(Metric):
    def terms(self, batch):
        kinds = SumOfSquares, Halved, Positives, Signs, Largest, Median, Distinct
        return {kind.__name__: kind(batch.error) for kind in kinds}

    def formula(self, total):
        numbers = total.SumOfSquares, total.Halved, total.Positives, total.Largest, total.Median
        return *numbers, total.Signs.tolist(), total.Distinct


def test_subclasses_of_statistics(ranks):
    check_metric(Subclassed, OUTPUT, expected=(22, 11, 4, 3, 1, [1, 1, 4], 5), ranks=ranks)


def test_classes_that_one_function_makes_are_told_apart(ranks):
    def times(factor):
        class Scaled(Sum):
            @staticmethod
            def value(merged):
                return factor * Sum.value(merged)

        return Scaled

    twice, thrice = times(2), times(3)

    class Both(Metric):
        def terms(self, batch):
            return {"twice": twice(batch.error), "thrice": thrice(batch.error)}

        def formula(self, total):
            return total.twice, total.thrice

    check_metric(Both, OUTPUT, expected=(12, 18), ranks=ranks)


def test_a_subclass_of_a_flag_still_raises():
    class Negative(Invalid):
        def __init__(self, values):
            super().__init__(values < 0, "negative targets", values)

    class Checked(Metric):
        def terms(self, batch):
            return {"negative": Negative(batch.y)}

    (metric := Checked()).update(OUTPUT)
    assert "negative targets, such as -2" in error_of(metric.compute)


@pytest.mark.parametrize(
    ("first", "second", "expected"), [(Sum, SumOfSquares, 28), (Largest, Max, 3), (Sum, Max, None)]
)
def test_one_name_for_two_classes(first, second, expected):
    class Switching(Metric):
        def terms(self, batch):
            return {"result": self.kind(batch.error)}

        def formula(self, total):
            return total.result

    metric = Switching()
    for metric.kind in (first, second):
        metric.update(OUTPUT)
    if expected is None:
        assert "one kind of statistic for a name" in error_of(metric.compute)
    else:
        assert metric.compute() == expected


class Weighted(Metric):
    """The mean error, where `weight_now` is that of the batch."""

    def terms(self, batch):
        weights = torch.full_like(batch.error, float(self.weight_now()))
        return {"errors": Sum(weights * batch.error), "weights": Sum(weights)}

    def formula(self, total):
        return total.errors / total.weights

    def weight_now(self):
        return self.weight


def stored_by_update():
    class Stores(Weighted):
        def update(self, output):
            self.weight = output[2]
            super().update(output[:2])

    return Stores(), None


def appended_by_update():
    weights = []

    class Appends(Weighted):
        def update(self, output):
            weights.append(output[2])
            super().update(output[:2])

        def weight_now(self):
            return weights[-1]

    return Appends(), None


def pair_of(output):
    return output[:2]


def set_from_outside():
    metric = Weighted(pair_of)
    return metric, lambda weight: setattr(metric, "weight", weight)


def set_by_the_transform():
    metric = Weighted(lambda output: setattr(metric, "weight", output[2]) or output[:2])
    return metric, None


def changed_in_place():
    metric = Weighted(pair_of)
    metric.weight = torch.zeros(())
    return metric, metric.weight.fill_


def kept_outside():
    current = {}

    class Reads(Weighted):
        def terms(self, batch):
            weights = torch.full_like(batch.error, current["weight"])
            return {"errors": Sum(weights * batch.error), "weights": Sum(weights)}

    return Reads(pair_of), lambda weight: current.update(weight=weight)


@pytest.mark.parametrize("is_in_group", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        stored_by_update,
        appended_by_update,
        set_from_outside,
        set_by_the_transform,
        changed_in_place,
        kept_outside,
    ],
)
def test_terms_sees_what_was_there_at_the_update(ranks, build, is_in_group):
    def job():
        metric, set_weight = build()
        engine = Engine(lambda _, step: (on_device([0.0] * 4), on_device([step[0]] * 4), step[1]))
        if set_weight:
            engine.add_event_handler(Events.ITERATION_STARTED, lambda: set_weight(engine.state.batch[1]))
        if is_in_group:
            MetricGroup({"mean": metric}).attach(engine, "all")
        else:
            metric.attach(engine, "mean")
        return engine.run([(1.0, 3), (5.0 + 4 * world().rank, 1)]).metrics["mean"]

    assert ranks.run(job) == [float(2 + Fraction(ranks.size - 1, 2))] * ranks.size


def test_terms_that_read_only_constants_take_many_batches_at_once():
    calls = []

    class Scaled(Weighted):
        def weight_now(self):
            calls.append(None)
            return self.weight

    (metric := Scaled()).weight = 2
    for _ in range(5):
        metric.update(OUTPUT)
    assert (metric.compute(), len(calls)) == (1, 1)


def test_terms_that_a_class_is_given_later_see_each_attribute_too():
    class Late(Metric):
        weight_now, formula = Weighted.weight_now, Weighted.formula

    Late.terms = Weighted.terms
    metric = Late()
    for metric.weight, error in ((3, 1.0), (1, 5.0)):
        metric.update(([0.0], [error]))
    assert metric.compute() == 2


def test_the_setattr_of_a_subclass_and_of_a_mixin_still_run():
    names = []

    class Mixin:
        def __setattr__(self, name, value):
            names.append(f"mixin {name}")
            super().__setattr__(name, value)

    class Both(Weighted, Mixin):
        def __setattr__(self, name, value):
            names.append(f"own {name}")
            super().__setattr__(name, value)

    Both().weight = 1
    assert names[-2:] == ["own weight", "mixin weight"]


@pytest.mark.parametrize("holder", ["a list", "the class", "a metric"])
def test_a_weight_that_changes_in_place_is_read_at_its_update(holder):
    weights = [0.0]

    class Weighted(Metric):
        def terms(self, batch):
            weight = torch.full_like(batch.error, self.weight())
            return {"errors": Sum(batch.error * weight), "weights": Sum(weight)}

        def formula(self, total):
            return total.errors / total.weights

    class InList(Weighted):
        def terms(self, batch):
            self.weight = lambda: weights[0]
            return super().terms(batch)

    class InClass(Weighted):
        held = torch.zeros(())

        def weight(self):
            return self.held.item()

    class InMetric(Weighted):
        def reset(self):
            super().reset()
            self.source = VariableAccumulation(lambda _, value: value)

        def weight(self):
            return float(self.source.accumulator)

    metric = {"a list": InList, "the class": InClass, "a metric": InMetric}[holder]()
    for error, weight in [(1.0, 3.0), (5.0, 1.0)]:
        weights[0] = InClass.held.fill_(weight).item()
        if holder == "a metric":
            metric.source.update(weight)
        metric.update((torch.zeros(4), torch.full((4,), error)))
    assert metric.compute() == 2
