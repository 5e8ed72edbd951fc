"""What is raised, or warned, when ranks fall out of step."""

from collections.abc import Iterable, Mapping
from itertools import groupby


class OutOfStepError(RuntimeError):
    """The ranks of a group are not doing the same thing. The message says which was doing what."""


class MismatchError(OutOfStepError):
    """Ranks met at different operations, or brought data that cannot be combined."""


class RankFailedError(OutOfStepError):
    """Another rank raised an exception."""


class RankLostError(OutOfStepError):
    """Another rank's process is gone."""


class DeadlineError(OutOfStepError):
    """Some rank did not arrive within ``INSTEP_TIMEOUT`` seconds."""


class JobExit(SystemExit):
    """The ranks have agreed to end with this status. `launch` takes it for no failure, and passes it on."""


class LateRankWarning(UserWarning):
    """Some rank has kept the others waiting for a long time. The wait goes on."""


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
