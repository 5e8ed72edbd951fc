"""What must be alike on all ranks, stated by code that may not communicate, such as a loader.

The statements wait for the next exchange, whose frame holds their digest. Only if the digests differ
do the ranks compare the statements themselves.
"""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ..backends.base import Backend
from ..backends.board import TransportError
from ..errors import MismatchError, table_by_rank


class Assumption(NamedTuple):
    """Something about which the ranks should agree.

    Attributes:
        subject: Ends the sentence "The ranks disagree about".
        is_vital: A difference is a sure sign of a wrong result, and so an error. Any other is a warning.
        may_change: Its value moves on from pass to pass, so it is compared at an exchange alone.
    """

    subject: str
    cure: str
    is_vital: bool = False
    may_change: bool = False


class Claimant:
    """Whoever states values. Its latest value for a subject counts, and it is warned of each once."""

    def __init__(self) -> None:
        self.warned_of: set[Assumption] = set()


Claims = dict[tuple[Claimant, Assumption], str]
Conflicts = dict[Assumption, str]


class Assumptions:
    """What one rank has stated since its last exchange."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._claims: Claims = {}
        self._round = 0
        self._posted: set[int] = set()

    def state(self, claimant: Claimant, values: Mapping[Assumption, object]) -> None:
        if self._backend.size > 1:
            self._claims |= {(claimant, assumption): str(value) for assumption, value in values.items()}

    def take(self) -> Claims:
        """All ranks call it once for each exchange."""
        claims, self._claims = self._claims, {}
        self._round += 1
        return claims

    def post(self) -> None:
        """For a rank that may soon wait in the user's own collective, where no exchange can reach it."""
        if self._claims and self._backend.board is not None:
            lasting = {key: value for key, value in self._claims.items() if not key[1].may_change}
            self._posted.add(self._round)
            self._backend.board.post(f"assumed.{self._round}", self._backend.rank, encode(lasting))
            self._backend.board.put(f"assumed.{self._round}.by.{self._backend.rank}", encode(lasting))

    def withdraw(self) -> None:
        """After an exchange, which has compared what was posted."""
        while self._posted and self._backend.board is not None:
            number = self._posted.pop()
            self._backend.board.withdraw(f"assumed.{number}", self._backend.rank)
            self._backend.board.delete(f"assumed.{number}.by.{self._backend.rank}")

    def check_posted(self) -> bool:
        """Compares with what others have posted so far. Returns whether there is no more to wait for."""
        if not self._claims or self._backend.board is None:
            return True
        found, is_complete = self._compare(self._round, self._claims)
        raise_if_vital(found)
        warn_once(found, self._claims)
        return is_complete

    def explain_wait(self, taken: Claims) -> str:
        """For a rank that waits in the exchange for which it took those claims."""
        found, _ = self._compare(self._round - 1, taken) if taken else ({}, True)
        return "".join(f"\n{text}" for text in found.values())

    def _compare(self, number: int, claims: Claims) -> tuple[Conflicts, bool]:
        """With rank 0 and both neighbours, which shows any difference to some rank. Then with all."""
        board, rank, size = self._backend.board, self._backend.rank, self._backend.size
        own, witnesses = {rank: encode(claims)}, {0, (rank - 1) % size, (rank + 1) % size} - {rank}
        with suppress(TransportError):
            if board is not None:
                texts = {each: board.get(f"assumed.{number}.by.{each}") for each in witnesses}
                posted = {each: text for each, text in texts.items() if text is not None}
                found = conflicts(posted | own) and conflicts(board.read(f"assumed.{number}") | posted | own)
                return found, len(posted) == len(witnesses)
        return {}, False


def encode(claims: Claims) -> str:
    return json.dumps(sorted({(each, value) for (_, each), value in claims.items()})) if claims else ""


def conflicts(encoded_by_rank: Mapping[int, str]) -> Conflicts:
    """A rank may have stated more than another, since it alone may peek at a loader. That is no conflict."""
    stated: dict[Assumption, dict[int, set[str]]] = {}
    for rank, encoded in encoded_by_rank.items():
        for fields, value in json.loads(encoded or "[]"):
            stated.setdefault(Assumption(*fields), {}).setdefault(rank, set()).add(value)
    found = {}
    for assumption, by_rank in stated.items():
        if set().union(*by_rank.values()) not in by_rank.values():
            table = table_by_rank({rank: " and ".join(sorted(each)) for rank, each in by_rank.items()})
            found[assumption] = f"The ranks disagree about {assumption.subject}:{table}\n{assumption.cure}"
    return found


def raise_if_vital(found: Conflicts) -> None:
    if texts := [text for assumption, text in found.items() if assumption.is_vital]:
        raise MismatchError("\n".join(texts))


def warn_once(found: Conflicts, claims: Claims) -> None:
    for claimant, assumption in claims:
        if assumption in found and assumption not in claimant.warned_of:
            claimant.warned_of.add(assumption)
            warnings.warn(found[assumption], stacklevel=1)
