import os
from contextlib import ExitStack

import pytest

from host_jobs import Launchers
from hosts import Network, why_not


@pytest.fixture(scope="session", autouse=True)
def _hosts_can_be_made():
    if reason := why_not():
        stop = pytest.fail if os.environ.get("INSTEP_TESTS_MUST_RUN") else pytest.skip
        stop(f"Cannot make hosts: {reason}")


@pytest.fixture
def make_hosts():
    """Takes the arguments of `Network`, and returns its hosts."""
    with ExitStack() as stack:
        yield lambda count, **options: stack.enter_context(Network(count, **options)).hosts


@pytest.fixture
def start(tmp_path_factory):
    launchers = Launchers(tmp_path_factory.mktemp("logs"))
    yield launchers
    # pytest shows this if the test failed.
    for task in launchers.tasks:
        print(f"==> {task.log} <==\n{task.output}")
