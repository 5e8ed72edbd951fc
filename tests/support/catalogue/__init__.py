"""The table of metrics under test. Each module here is a family, with a list of ROWS."""

import importlib
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import instep.metrics

# Wrappers, and metrics whose result depends on time or on the order of steps, with the file that has them in
# the matrix.
TESTED_APART = {
    "Bootstrap": "tests/metrics/analysis/test_table.py",
    "BySlice": "tests/metrics/analysis/test_table.py",
    "Weighted": "tests/metrics/analysis/test_table.py",
    "Frequency": "tests/metrics/test_frequency.py",
    "HSIC": "tests/metrics/test_embeddings.py",
    "MaximumMeanDiscrepancy": "tests/metrics/test_embeddings.py",
    "from_torchmetrics": "tests/metrics/bridge/test_across_ranks.py",
    "RunningAverage": "tests/metrics/test_running_average.py",
}


@dataclass(frozen=True)
class Row:
    """One metric with one set of options."""

    name: str
    options: str
    make: Callable
    """Gets instep.metrics or ignite.metrics, and builds the metric from it."""
    data: Callable
    """Gives all samples as one argument of update."""
    reference: Callable
    """Gets the columns of the data, tensors as NumPy arrays, and gives the right result."""
    like_ignite: bool = True
    splits: bool = True
    """Whether it goes through the whole matrix. Rows that only vary the formula need not."""
    reads_values: bool = False
    """Its update looks at the values, and so waits for a device."""
    takes_slices: bool = True
    """If not, no wrapper is tried on it here."""
    takes_weights: bool = True
    has_interval: bool = True
    has_sample_results: bool = True

    def build(self, package=instep.metrics):
        importlib.import_module(f"{package.__name__}.regression")
        return self.make(package)

    def columns(self):
        data = self.data()
        return [_as_reference_input(column) for column in (data if isinstance(data, tuple) else [data])]

    def __str__(self):
        return f"{self.name}-{self.options}".rstrip("-")


def all_rows():
    families = pkgutil.iter_modules(__path__)
    return [row for family in families for row in importlib.import_module(f"catalogue.{family.name}").ROWS]


def _as_reference_input(column):
    if not isinstance(column, torch.Tensor):
        return column
    return (column.double() if column.is_floating_point() else column).numpy()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def exact_mean(terms):
    return math.fsum(terms) / len(terms)


def assert_close(actual, expected, tolerance, typed=False):
    """With `typed`, containers and leaves must also be of the same kinds."""
    if typed:
        kind = float if isinstance(expected, np.floating) else type(expected)
        assert isinstance(actual, kind), f"{type(actual)} where ignite gives {type(expected)}"
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key], tolerance, typed)
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted, tolerance, typed)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        assert np.shape(actual) == np.shape(expected)
        wanted = pytest.approx(np.asarray(expected, float), rel=tolerance, abs=tolerance, nan_ok=True)
        assert np.asarray(actual, float) == wanted
