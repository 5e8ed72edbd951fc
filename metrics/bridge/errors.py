"""The refusal of a metric."""


class UnmergeableError(Exception):
    """The metric's result cannot be put together from single batches. Its text is the reason and the cure."""


def refusal(metric: str, reason: object) -> TypeError:
    """What the user gets. A wrapper would take a ValueError for a slice that has no result."""
    return TypeError(f"from_torchmetrics cannot merge {metric}: {reason}.")


def outside_add_state(name: str) -> UnmergeableError:
    return UnmergeableError(
        f"it keeps something of its batches in {name!r}, which is no state. "
        "Declare that with add_state in its constructor"
    )
