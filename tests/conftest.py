import gc
import os
import runpy
from pathlib import Path

STARTUP = Path(__file__).with_name("support") / "startup"


def pytest_configure():
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))


def pytest_collection_finish():
    # Otherwise each gc.collect() of a test walks through all the tests.
    gc.freeze()
