"""What the installed Horovod was built with."""

import importlib


def horovod_has_mpi() -> bool:
    """False too where Horovod is missing, or does not load."""
    try:
        return bool(importlib.import_module("horovod.torch").mpi_built())
    except (ImportError, OSError, AttributeError):
        return False
