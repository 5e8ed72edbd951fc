"""From every rank's note to the report: who holds the job up, and whether the wait can ever end."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from ...errors import name_ranks, table_by_rank

COLLECTIVES, EXCHANGES = "c:", "x:"
"""With a group's key, these name a count."""

_MOST_ROWS, _LONGEST_LIST, _LONGEST_TABLE = 12, 120, 2000
_PLURALS = {"is": "are", "has": "have", "waits": "wait"}
_SILENT = "is not answering"
_WHY_SILENT = "A rank that does not answer is dead, frozen, cut off, holding the GIL, or yet to call instep."
_NEVER_ENDS = (
    "These waits can never end. That is a deadlock, so the job is ended. Every rank must take the same "
    "number of steps, and make the same collective calls in the same order. train_loader evens out the "
    "steps, and evaluate keeps the ranks of a sharded model in step. For a handler or a metric that one rank "
    "runs alone, as under `if rank == 0:`, pass group=local(). For evaluate or Validation, pass it to the "
    "loader and the metrics too."
)
_GOES_ON = "The wait goes on. INSTEP_WATCHDOG=end would end the job once it passes INSTEP_TIMEOUT."
_WILL_END = "The wait goes on until it passes INSTEP_TIMEOUT."
_TOO_LONG = "The wait has passed INSTEP_TIMEOUT, so INSTEP_WATCHDOG=end ends the job."


class Note(NamedTuple):
    """One rank's answer.

    Attributes:
        doing: Follows "rank 3".
        counts: How many collectives and exchanges it has started, in each of its groups.
        serial: Changes whenever the rank moves.
        waits_on: The count that others must reach to free it. None if that is not known.
        is_blocked: Nothing but other ranks can make it start another collective.
        kind: That of its `Wait`.
        exchange: The number and the tag of the exchange of all ranks that it waits in.
    """

    doing: str
    place: str
    counts: dict[str, int]
    serial: int
    is_waiting: bool = False
    waits_on: str | None = None
    is_blocked: bool = False
    is_long_work: bool = False
    kind: str | None = None
    exchange: tuple[int, str] | None = None


class Findings(NamedTuple):
    """What all ranks are told. Its size does not grow with the world.

    Attributes:
        seconds: How long the rank that asked had waited.
        is_excused: The wait is for instep's own long work.
        is_of_all: It is more than one rank's own line.
        exchange: The number of the exchange of all ranks, whom it lacks, and the table of those in it.
    """

    seconds: float
    heading: str
    table: str
    blame: str
    outlook: str
    ends_job: bool
    is_excused: bool
    is_of_all: bool = True
    exchange: tuple[int, str, str] | None = None

    @property
    def text(self) -> str:
        return f"{self.heading}{self.table}\n{self.blame} {self.outlook}".rstrip()


class Waits:
    """Who waits for whom."""

    def __init__(self, notes: Mapping[int, Note], size: int) -> None:
        self._notes, self._everyone = notes, frozenset(range(size))
        self._silent = self._everyone - notes.keys()
        self._behind, self._elsewhere = cache(self._find_behind), cache(self._find_elsewhere)
        self._members = cache(self._find_members)

    def never_ending(self) -> dict[int, Note]:
        """The ranks that are blocked, and that only such ranks could free."""
        if self._silent:
            return {}
        could_free: dict[int, frozenset[int]] = {}
        mismatched = self._mismatched()
        for rank, note in self._notes.items():
            if note.is_blocked and not note.is_waiting:
                could_free[rank] = frozenset()
            elif note.is_blocked and ((left_out := self._left_out_by(note)) or rank in mismatched):
                is_exchange = (note.waits_on or "").startswith(EXCHANGES)
                could_free[rank] = left_out if is_exchange else self._members(note.waits_on)
        stuck = set(could_free)
        while freed := {rank for rank in stuck if not could_free[rank] <= stuck}:
            stuck -= freed
        notes = {rank: self._notes[rank] for rank in stuck}
        return notes if any(note.is_waiting for note in notes.values()) else {}

    def findings(self, seconds: float, never_ends: bool, is_overdue: bool | None) -> Findings:
        """``is_overdue`` is None unless the user has asked for a long wait to end the job."""
        holders = self._holders()
        at_work = (self._notes.get(rank) for rank in holders or self._everyone)
        ends_job = never_ends or bool(is_overdue)
        return Findings(
            seconds,
            f"ranks have been waiting for {seconds:.0f} s.",
            _table({rank: self._notes.get(rank) for rank in self._everyone}, first=holders),
            self._blame(holders),
            _NEVER_ENDS if never_ends else _outlook(is_overdue),
            ends_job,
            is_excused=not ends_job and all(note and note.is_long_work for note in at_work),
            exchange=self._exchange(),
        )

    def _find_behind(self, name: str, count: int) -> frozenset[int]:
        return frozenset(rank for rank, note in self._notes.items() if note.counts.get(name, count) < count)

    def _find_elsewhere(self, name: str, count: int) -> frozenset[int]:
        """Counts of collectives can drift, so a rank that may be in the operation is left aside."""
        behind = ((rank, self._notes[rank]) for rank in self._behind(name, count))
        inside = (name,) if name.startswith(EXCHANGES) else (name, None)
        return frozenset(rank for rank, note in behind if not (note.is_waiting and note.waits_on in inside))

    def _find_members(self, name: str | None) -> frozenset[int]:
        return frozenset(rank for rank, note in self._notes.items() if name is None or name in note.counts)

    def _left_out_by(self, note: Note) -> frozenset[int]:
        """The ranks that have not come to the operation. If there are none, it is under way."""
        if note.waits_on is not None:
            return self._elsewhere(note.waits_on, note.counts.get(note.waits_on, 0))
        counts = (item for item in note.counts.items() if item[0].startswith(COLLECTIVES))
        return frozenset().union(*(self._elsewhere(*item) for item in counts))

    def _mismatched(self) -> set[int]:
        """The ranks that have come to one place in a group's order, with operations that do not pair."""
        known = {rank: note for rank, note in self._notes.items() if note.is_waiting and note.kind}
        places = {(each.waits_on, each.counts.get(each.waits_on)) for each in known.values() if each.waits_on}
        found: set[int] = set()
        for name, count in places:
            there = {rank: note.kind for rank, note in known.items() if _is_at(note, name, count or 0)}
            if len(set(there.values())) > 1:
                found.update(there)
        return found

    def _holders(self) -> frozenset[int]:
        """Those that are waited for, and are not waiting themselves."""
        waiting = {rank: note for rank, note in self._notes.items() if note.is_waiting}
        awaited = frozenset().union(*{self._left_out_by(note) for note in waiting.values()}) | self._silent
        members = frozenset().union(*{self._members(note.waits_on) for note in waiting.values()})
        # Where the counts show nothing, it can be any rank of the groups in which ranks wait.
        return frozenset(awaited - waiting.keys() or members - waiting.keys())

    def _blame(self, holders: frozenset[int]) -> str:
        if holders:
            blame = f"The job is held up by {_listed(holders)}."
            return f"{blame} {_WHY_SILENT}" if self._silent else blame
        if self._mismatched() or any(map(self._left_out_by, self._notes.values())):
            return "The ranks are waiting for each other."
        return "All ranks have arrived. Their operations may differ, or the network may be slow or broken."

    def _exchange(self) -> tuple[int, str, str] | None:
        inside = {rank: note.exchange for rank, note in self._notes.items() if note.exchange}
        if not inside:
            return None
        number = min(number for number, _ in inside.values())
        tags = {rank: tag for rank, (own, tag) in inside.items() if own == number}
        outside = self._everyone - tags.keys()
        # A rank that came, and has given up at its own deadline, is not the one that is late.
        missing = outside & (self._left_out_by(self._notes[min(tags)]) | self._silent) or outside
        return number, _listed(missing) if missing else "", table_by_rank(tags)[:_LONGEST_TABLE]


def _is_at(note: Note, name: str, count: int) -> bool:
    if note.waits_on is None:
        # DDP starts one operation after another, without waiting for the first.
        return note.counts.get(name, -1) >= count
    return (note.waits_on, note.counts.get(name)) == (name, count)


def own_findings(rank: int, note: Note, seconds: float, trouble: str, is_overdue: bool | None) -> Findings:
    """For a rank that cannot hear from the others."""
    ends_job = note.is_waiting and bool(is_overdue)
    return Findings(
        seconds,
        f"rank {rank} has {'been waiting' if note.is_waiting else 'taken no step'} for {seconds:.0f} s.",
        _table({rank: note}, first=()),
        f"It cannot ask where the others are: {trouble}.",
        _outlook(is_overdue) if note.is_waiting else "",
        ends_job,
        is_excused=note.is_long_work and not ends_job,
        is_of_all=False,
    )


def _outlook(is_overdue: bool | None) -> str:
    return _GOES_ON if is_overdue is None else _TOO_LONG if is_overdue else _WILL_END


def _table(notes: Mapping[int, Note | None], first: Iterable[int]) -> str:
    """Equal ranks share a row. If there are too many rows, those of the ``first`` ranks are kept."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank in dict.fromkeys([*sorted(first), *sorted(notes)]):
        note = notes[rank]
        alike.setdefault((note.doing, note.place) if note else (_SILENT, ""), []).append(rank)
    kept = sorted(list(alike.items())[:_MOST_ROWS], key=lambda row: min(row[1]))
    rows = [(_listed(ranks), _in_number(doing, len(ranks)), place) for (doing, place), ranks in kept]
    who_width, doing_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{who:{who_width}}  {doing:{doing_width}}  {place}".rstrip() for who, doing, place in rows]
    if left_out := len(notes) - sum(len(ranks) for _, ranks in kept):
        lines.append(f"and {left_out} more")
    return "".join(f"\n  {line}" for line in lines)


def _in_number(doing: str, count: int) -> str:
    verb, _, rest = doing.partition(" ")
    return f"{_PLURALS[verb]} {rest}" if count > 1 else doing


def _listed(ranks: Iterable[int]) -> str:
    text = name_ranks(ranks)
    return text if len(text) <= _LONGEST_LIST else f"{text[:_LONGEST_LIST].rpartition(',')[0]}, ..."
