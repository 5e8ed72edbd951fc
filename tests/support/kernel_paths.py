"""Runs code with the kernels and without them."""

import os
from contextlib import contextmanager
from importlib.util import find_spec
from unittest import mock

import pytest

from instep.metrics.kernels import loading


def need_numba():
    if find_spec("numba") is None or os.environ.get("NUMBA_DISABLE_JIT") == "1":
        pytest.skip("Numba is missing or turned off")


@contextmanager
def with_kernels():
    need_numba()
    with mock.patch.object(loading, "_compiler", loading._import_compiler()):
        yield


@contextmanager
def without_kernels():
    with mock.patch.multiple(loading, _compiler=None, _import_compiler=lambda: None):
        yield
