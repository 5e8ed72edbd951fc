import os
import runpy
from pathlib import Path

import pytest

STARTUP = Path(__file__).with_name("support") / "startup"
finish_starting = runpy.run_path(str(STARTUP / "sitecustomize.py"))["finish_starting"]


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Plain pytest runs one row of the matrix, and uses every core unless it is given files."""
    option = config.option
    if option.markexpr == "not slow" and not (option.instep_backend or option.instep_world_size):
        option.instep_backend, option.instep_world_size = ["gloo"], [2]
        is_worker = hasattr(config, "workerinput")
        if not (option.file_or_dir or is_worker) and getattr(option, "numprocesses", 0) is None:
            option.numprocesses, option.maxprocesses, option.dist = "logical", 8, "loadfile"
    return (yield)


def pytest_configure():
    # Idle threads of torch would spin, and take the cores from other tests.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))


def pytest_collection_finish():
    finish_starting()


@pytest.fixture
def new_workers(_instep_pool):
    """For a test that the models or threads which earlier tests left in the ranks would disturb."""
    _instep_pool.close()
