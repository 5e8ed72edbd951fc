"""Inside torch.compile, a metric runs as it does outside, and is no reason to compile again."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from instep.metrics import Bootstrap, BySlice, Frequency, MeanAbsoluteError, RunningAverage, Weighted

import catalogue
from catalogue import assert_close, seeded
from helpers import run_python

VALUES = torch.rand(6, generator=seeded(0))
TRIPLE = VALUES, VALUES * 3, torch.arange(6) % 2
CASES = {str(row): (row.build, row.data) for row in {row.name: row for row in catalogue.all_rows()}.values()}
CASES |= {
    "RunningAverage of a loss": (lambda: RunningAverage(output_transform=abs), VALUES.sum),
    "RunningAverage of a metric": (lambda: RunningAverage(MeanAbsoluteError()), lambda: TRIPLE[:2]),
    "Weighted by a column": (lambda: Weighted(MeanAbsoluteError(), 2), lambda: TRIPLE),
    "BySlice by a column": (lambda: BySlice(MeanAbsoluteError(), 2), lambda: TRIPLE),
    "Bootstrap of a pair": (lambda: Bootstrap(MeanAbsoluteError()), lambda: TRIPLE[:2]),
}


def compiled_steps(metric, output, steps):
    """The operations in each graph that was compiled."""
    graphs = []

    def counting(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def step(x):
        x = torch.sin(x)
        metric.update(output)
        return torch.cos(x)

    torch.compiler.reset()
    step = torch.compile(step, backend=counting)
    step(VALUES)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(steps - 1):
            step(VALUES)
    return graphs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:Bootstrap has fewer")
@pytest.mark.parametrize(("make", "data"), CASES.values(), ids=CASES)
def test_update_is_never_compiled(make, data):
    inside, outside, output = make(), make(), data()
    assert compiled_steps(inside, output, 3) == [[torch.sin], [torch.cos]]
    for _ in range(3):
        outside.update(tree_map_only(torch.Tensor, torch.clone, output))
    assert repr(inside.compute()) == repr(outside.compute())
    if not isinstance(inside, Bootstrap):
        assert_close(inside.compute(), outside.compute(), 0)


def test_nor_is_that_of_frequency():
    assert compiled_steps(metric := Frequency(), 64, 3) == [[torch.sin], [torch.cos]]
    assert (metric.compute() > 0, metric.num_samples) == (True, 3)


@pytest.mark.slow
def test_the_compiler_is_not_imported():
    program = """
import sys, ignite.metrics
# ignite imports torch-xla wherever that is installed, and that imports the compiler.
before = set(sys.modules)
import instep.metrics
metric = instep.metrics.Accuracy()
metric.update(([1], [1]))
print(metric.compute(), "torch._dynamo" in sys.modules.keys() - before)
"""
    assert run_python("-c", program).split() == ["1.0", "False"]
