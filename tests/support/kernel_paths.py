"""Runs code with the kernels and without them."""

from contextlib import contextmanager
from unittest import mock

import pytest

from instep.metrics.kernels import loading


@contextmanager
def with_kernels():
    pytest.importorskip("numba")
    with mock.patch.object(loading, "_compiler", loading._import_compiler()):
        yield


@contextmanager
def without_kernels():
    with mock.patch.multiple(loading, _compiler=None, _import_compiler=lambda: None):
        yield
