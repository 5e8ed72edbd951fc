import math

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine

import instep.metrics
from instep.distributed import world
from instep.metrics import Average, BatchFiltered, BatchWise, GeometricAverage, VariableAccumulation

from catalogue import assert_close
from helpers import error_of, mine, on_device


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def attached(metric, outputs, *usage):
    engine = Engine(lambda _, output: output)
    metric.attach(engine, "result", *usage)
    return engine.run(outputs).metrics["result"]


@pytest.mark.parametrize("run", [attached, lambda metric, outputs: computed(metric, *outputs)])
@pytest.mark.parametrize(
    "outputs",
    [[1, 2.5, 7], torch.tensor([1.0, 2.5, 7.0]), torch.tensor([[1, 2], [3, 9]]), torch.ones(2, 3, 1) * 2],
    ids=["numbers", "0-d", "vectors", "columns"],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.Average(),
        lambda m: m.GeometricAverage(),
        lambda m: m.VariableAccumulation(lambda a, x: a / 2 + x),
    ],
    ids=["Average", "GeometricAverage", "VariableAccumulation"],
)
def test_agrees_with_ignite_on_each_form_of_output(make, outputs, run):
    assert_close(*(run(make(m), list(outputs)) for m in (instep.metrics, ignite.metrics)), 1e-5, typed=True)


def test_numbers_on_uneven_ranks_do_not_cancel(ranks):
    def job():
        values = [1e30, 3.0, -1e30, 1.0] if world().size == 1 else mine([[1e30, 3.0, 1.0], [-1e30]], [])
        return computed(Average(), torch.empty(0), *values).item()

    assert ranks.run(job) == [1.0] * ranks.size


@pytest.mark.ranks(min_size=2)
@pytest.mark.parametrize("make", [Average, lambda: VariableAccumulation(torch.add)])
def test_ranks_with_different_shapes(ranks, make):
    for error in ranks.run(lambda: error_of(computed, make(), on_device(mine([[1, 2]], [1, 2, 3])))):
        assert "(2,)" in error
        assert "(3,)" in error


def test_usages():
    assert attached(Average(), [1, 2, 3, 8], BatchWise()) == 8
    assert attached(Average(), [1, 2, 3, 8], BatchFiltered(every=2)) == 5


def test_nan_spoils_its_own_element_and_warns():
    with pytest.warns(RuntimeWarning, match="samples with NaN: 1 on rank 0"):
        assert_close(computed(Average(), torch.tensor([[1, math.nan], [3, 1]])), [2, math.nan], 0)


def test_geometric_average_at_the_extremes():
    assert computed(GeometricAverage(), 0, 5) == 0
    assert computed(GeometricAverage(), 1e300, 1e300) == pytest.approx(1e300, rel=1e-12)
    with pytest.warns(RuntimeWarning, match="negative or NaN: 1 on rank 0"):
        assert math.isnan(computed(GeometricAverage(), -1, 5))


def test_accumulation_that_does_not_add_goes_on_from_a_saved_state():
    first, second, third = (VariableAccumulation(torch.maximum) for _ in range(3))
    assert first.compute() == (0, 0)
    first.update(value := torch.tensor(5.0, requires_grad=True))
    second.load_state_dict(first.state_dict())
    third._load_state_dict_per_rank(first._state_dict_per_rank())
    assert computed(second, value - 2) == computed(third, value - 2) == (5, 2)
    assert not second.accumulator.requires_grad


@pytest.mark.parametrize("make", [Average, GeometricAverage, lambda: VariableAccumulation(torch.add)])
@pytest.mark.parametrize("output", ["1", None, (torch.ones(2), torch.ones(2)), {"loss": 1}], ids=type)
def test_a_bad_output_changes_nothing(make, output):
    metric = make()
    before = computed(metric, 2)
    assert error_of(metric.update, output).startswith("TypeError: The output must be")
    assert metric.compute() == before


def test_a_change_of_shape_raises():
    assert "shape (2,) so far" in error_of(computed, Average(), torch.ones(2), torch.ones(3))


def test_a_result_is_a_contiguous_tensor_of_its_own():
    values = torch.arange(12.0).view(3, 4).T
    total, average = VariableAccumulation(lambda a, x: a + x), Average()
    total.update(values)
    average.update(values)
    for result in total.compute()[0], average.compute():
        assert result.is_contiguous() and result.untyped_storage().resizable()
