"""Imports of the libraries that only some features need."""

import importlib
from typing import Any


def require(module: str, *, feature: str, install: str) -> Any:
    """Imports ``module``. If it is missing, the error gives the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f"{feature} needs {module}, which is not installed. Run: {install}"
        raise ModuleNotFoundError(message, name=error.name) from error
