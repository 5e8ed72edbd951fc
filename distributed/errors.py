"""What is raised, or warned, when ranks fall out of step."""

from collections.abc import Iterable, Mapping
from itertools import groupby


class OutOfStepError(RuntimeError):
    """The base class of the errors that are raised when ranks are not doing the same thing.

    The message says which rank was doing what. After a `MismatchError` or a `RankFailedError` the ranks
    are still in step, so they may catch it and go on. After a `RankLostError` or a `DeadlineError`, every
    further call on the group raises this class itself.
    """


class MismatchError(OutOfStepError):
    """The ranks reached different operations, or brought data that cannot be combined.

    All ranks raise it as soon as they meet. The usual cause is a call under a condition that holds on some
    ranks only. It is also raised when the ranks' loaders, models or settings differ in a way that would
    give a wrong result.
    """


class RankFailedError(OutOfStepError):
    """Another rank raised an exception.

    When a rank raises inside `launch`, `evaluate` or the work of one of instep's handlers, it gets its own
    exception, and the other ranks get this one, which names that rank and its error. They get it when they
    next communicate through instep, or within seconds if they are in `evaluate`.

    `launch` also raises it in the process that started the ranks. There the message has the rank's
    traceback, and ``__cause__`` is the original exception if that can be pickled.
    """


class RankLostError(OutOfStepError):
    """Another rank's process has died, or the connection to it has broken.

    The message names that rank, and says what the others were doing. The group cannot be used again.
    """


class DeadlineError(OutOfStepError):
    """A rank did not arrive in time, or the ranks are in a deadlock.

    The deadline is ``INSTEP_TIMEOUT`` seconds, 1800 by default. A deadlock that the watchdog can prove
    raises this error sooner, at the time of a `LateRankWarning`. The message says where each rank was.
    The group cannot be used again.
    """


class JobExit(SystemExit):
    """The ranks have agreed to end with this status. `launch` takes it for no failure, and passes it on."""


class LateRankWarning(UserWarning):
    """A rank has kept the others waiting for 30 s, or for half of ``INSTEP_TIMEOUT`` if that is less.

    The message names the late rank and says where it is. The others keep waiting until it arrives, or until
    they raise `DeadlineError`.
    """


def name_ranks(ranks: Iterable[int]) -> str:
    """Gives "rank 1" or "ranks 0, 2-7", short enough to read at any world size."""
    ordered = sorted(ranks)
    spans: list[str] = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else map(str, run)
    return f"rank{'s' if len(ordered) > 1 else ''} {', '.join(spans)}"


def table_by_rank(texts: Mapping[int, str]) -> str:
    """One indented line for each distinct text, with the ranks that it belongs to."""
    ranks_of: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        ranks_of.setdefault(text, []).append(rank)
    return "".join(f"\n  {name_ranks(ranks)}: {text}" for text, ranks in ranks_of.items())


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def shortened(description: str) -> str:
    """The first line of what `describe_error` gives, with dots if more follows."""
    kind, colon, message = description.partition(": ")
    first, *rest = message.strip().splitlines() or [""]
    return f"{kind}{colon}{first}{' ...' if rest else ''}"
