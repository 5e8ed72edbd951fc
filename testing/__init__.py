"""Tools for testing metrics and handlers on many ranks. The ``ranks`` fixture is a pytest plugin."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .metric_check import check_metric

__all__ = ["check_metric"]


def __getattr__(name: str) -> Any:
    # pytest imports this package in every project of the environment, and torch takes seconds to load.
    if name == "check_metric":
        from .metric_check import check_metric

        return check_metric
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
