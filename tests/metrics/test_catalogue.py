"""Every exported metric goes through check_metric on every row of the matrix, and meets its reference."""

import inspect

import ignite.metrics
import pytest
import torch
from ignite.engine import Engine
from torch.utils._pytree import tree_leaves, tree_map

import instep.metrics
from instep.testing import check_metric

import catalogue
from catalogue import assert_close

ROWS = catalogue.all_rows()


def rows_where(condition):
    return pytest.mark.parametrize("row", [row for row in ROWS if condition(row)], ids=str)


def computed(metric, output):
    metric.update(output)
    return metric.compute()


@rows_where(lambda row: True)
def test_agrees_with_its_reference(row):
    assert_close(computed(row.build(), row.data()), row.reference(*row.columns()), 1e-12)


@rows_where(lambda row: row.like_ignite)
def test_agrees_with_ignite(row):
    assert_close(
        computed(row.build(), row.data()), computed(row.build(ignite.metrics), row.data()), 1e-5, typed=True
    )


# That row's own function makes tensors.
@pytest.mark.slow
@rows_where(lambda row: str(row) != "EpochMetric-scores")
def test_the_default_device_makes_no_difference(row):
    output = row.data()
    with torch.device("meta"):
        metric, resumed = row.build(), row.build()
        result = computed(metric, output)
        resumed.load_state_dict(metric.state_dict())
        results = [result, resumed.compute()]
    assert_close(results, [computed(row.build(), output)] * 2, 0, typed=True)


@rows_where(lambda row: row.like_ignite and isinstance(row.data(), tuple))
def test_takes_further_entries_where_ignite_does(row):
    output = row.data()
    longer = (*output, torch.arange(len(output[0])), "more")

    def in_a_group(metric, output):
        return computed(instep.metrics.MetricGroup({"it": metric}), list(output))["it"]

    def attached(metric, output):
        engine = Engine(lambda _, batch: batch)
        metric.attach(engine, "it")
        engine.run([output])
        return metric.compute()

    try:
        computed(row.build(ignite.metrics), longer)
    except ValueError:
        for run in (computed, in_a_group, attached):
            with pytest.raises(ValueError, match=r"Expected .*\(y_pred, y\)"):
                run(row.build(), longer)
    else:
        for run in (computed, in_a_group, attached):
            assert_close(run(row.build(), longer), computed(row.build(), output), 0)


@rows_where(lambda row: row.like_ignite and row.name not in ("EpochMetric", "MetricGroup"))
def test_has_ignites_public_attributes(row):
    ours, theirs = row.build(), row.build(ignite.metrics)
    for metric in (ours, theirs):
        metric.update(row.data())
    names = {name for name in vars(theirs) if not name.startswith("_")} - {"internal_metrics"}
    # Those of a MetricsLambda hold its operands, which are not the same ones.
    for name in () if isinstance(theirs, ignite.metrics.MetricsLambda) else names:
        own, wanted = getattr(ours, name), getattr(theirs, name)
        if name == "compute_fn":
            assert_close(own(*row.data()), ours.compute(), 0)
        elif name == "smoother":
            assert own.smooth == wanted.smooth
        elif wanted is None:
            assert own is None
        else:
            assert_close(own, wanted, 1e-5)


@rows_where(lambda row: row.splits)
def test_same_bits_everywhere(row, ranks):
    result = check_metric(row.build, row.data(), ranks=ranks)
    assert_close(result, row.reference(*row.columns()), 1e-12)


def test_every_exported_metric_has_a_row():
    packages = [instep.metrics, *(getattr(instep.metrics, name) for name in instep.metrics.__all__)]
    exported = {
        name
        for package in filter(inspect.ismodule, packages)
        if package is not instep.metrics.statistics
        for name in package.__all__
        if callable(value := getattr(package, name))
        and not (inspect.isclass(value) and issubclass(value, ignite.metrics.MetricUsage))
    }
    assert exported - {"Metric", "Interval", "coco_tensor_list_to_dict_list"} == {
        row.name for row in ROWS if row.splits
    } | set(catalogue.TESTED_APART)


def is_all_tensors(row):
    data = row.data()
    return all(isinstance(column, torch.Tensor) for column in (data if isinstance(data, tuple) else [data]))


# That row's own function hands the first batch to NumPy.
@pytest.mark.slow
@pytest.mark.parametrize("elements", [1, 20_000, 300_000])
@rows_where(lambda row: is_all_tensors(row) and str(row) != "EpochMetric-scores")
def test_the_callers_tensors_can_still_be_resized(row, elements):
    data = row.data()
    copies = -(-elements // (data[0] if isinstance(data, tuple) else data).numel())
    output = tree_map(lambda column: torch.cat([column] * copies), data)
    update_and_fold(row.build(), output)
    assert all(column.untyped_storage().resizable() for column in tree_leaves(output))


def update_and_fold(metric, output):
    metric.update(output)
    for leaf in metric._leaves() if hasattr(metric, "_leaves") else [metric]:
        for feed in leaf._rank_state.feeds:
            feed.fold_held()


def never_waits(row):
    return is_all_tensors(row) and not row.reads_values


@rows_where(never_waits)
def test_update_needs_no_values(row):
    """A meta tensor has none, so whatever would wait for a device raises instead."""
    metric, output = row.build(), tree_map(lambda column: column.to("meta"), row.data())
    update_and_fold(metric, output)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        metric.compute()


@pytest.mark.ranks(backends=["nccl"], max_size=1)
@rows_where(never_waits)
def test_update_never_waits_for_cuda(row, ranks):
    def job():
        metric, output = row.build(), tree_map(torch.Tensor.cuda, row.data())
        torch.cuda.set_sync_debug_mode("error")
        try:
            update_and_fold(metric, output)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return metric.compute()

    assert_close(ranks.run(job)[0], row.reference(*row.columns()), 1e-12)
