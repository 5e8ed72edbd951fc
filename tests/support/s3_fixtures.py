"""The ``s3`` fixture. A test file imports both functions."""

import pytest

from s3 import serving


@pytest.fixture(name="_s3_server", scope="module")
def s3_server():
    with serving() as server:
        yield server


@pytest.fixture(name="s3")
def working_s3(_s3_server):
    yield _s3_server
    _s3_server.recover()
