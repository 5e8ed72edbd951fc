"""Keeps the ranks of a sharded model in step, since each forward pass needs all of them.

Before each step the ranks tell each other whether they have a batch. One that has run out repeats a batch
until all have, and only then ends its epoch.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ignite.engine import Engine, Events

from ...common.nested import map_tensors
from ...distributed.backends.torch.dtensors import local_part
from ...distributed.data.fingerprints import fingerprint
from ...distributed.data.repeats import Repeats, note_repeats, noting_repeats
from ...distributed.data.shares import Share
from ...distributed.discovery import GroupLike
from ...distributed.errors import MismatchError, name_ranks, table_by_rank
from ...distributed.models.sharded import ShardedModels
from ..engine import internals
from ..engine.phases import Phase, add_in_phase
from .spare_batch import SpareBatch
from .unseen import unseen

_HAS_BATCH, _HAS_RUN_OUT, _NEEDS_SPARE = "has a batch", "has run out", "has no batch to repeat"
_IS_TERMINATED = "was terminated"
_SAME_BATCHES = (
    "Ranks that share out a layer by tensor parallelism need the same batches. Deal the data over the "
    'other ranks alone, as eval_loader does with group=mesh["dp"].'
)


@contextmanager
def in_lockstep(
    evaluator: Engine, loader: Iterable[Any], sharded: ShardedModels, group: GroupLike
) -> Iterator[None]:
    """For one run of the evaluator. Afterwards the models are sharded as they were before."""
    lockstep = _Lockstep(evaluator, loader, sharded, group)
    handlers: list[tuple[Any, Callable[[Engine], None], Phase]] = [
        # As late as can be, so that the others hear of an error here, and not inside the model.
        (Events.ITERATION_STARTED, lockstep.before_step, Phase.LAST),
        # Before metrics and handlers, which wait for the ranks that are still at work.
        (Events.EPOCH_COMPLETED, lockstep.after_last_step, Phase.CLEAR),
        (Events.TERMINATE, lockstep.after_last_step, Phase.CLEAR),
        (Events.COMPLETED, lockstep.after_last_step, Phase.CLEAR),
    ]
    with lockstep.channel.guard("evaluate"), noting_repeats(), sharded.resharding(), ExitStack() as stack:
        for event, handler, phase in handlers:
            add_in_phase(evaluator, event, handler, phase)
            stack.callback(evaluator.remove_event_handler, handler, event)
        yield
        lockstep.after_last_step(evaluator)
        lockstep.channel.gather("the end of a sharded model's evaluation")


class _Lockstep:
    def __init__(
        self, evaluator: Engine, loader: Iterable[Any], sharded: ShardedModels, group: GroupLike
    ) -> None:
        self.channel = sharded.channel(group)
        self._evaluator, self._sharded = evaluator, sharded
        self._job_ranks = self.channel.backend.job_ranks
        self._spare, self._share = SpareBatch(loader), Share()
        self._steps, self._is_over = 0, False

    def before_step(self, engine: Engine) -> None:
        if engine.should_terminate or engine.should_terminate_single_epoch:
            return
        if not self._steps:
            self._spare.keep(engine.state.batch)
        if self._sharded.partners:
            self._share.note(engine.state.batch)
        self._agree_on_step(_HAS_BATCH)

    def after_last_step(self, engine: Engine) -> None:
        if self._is_over:
            return
        self._is_over = True
        if self._agree_on_step(_IS_TERMINATED if engine.should_terminate else _HAS_RUN_OUT):
            with unseen(engine, self._sharded.models):
                self._repeat()
                while self._agree_on_step(_HAS_RUN_OUT):
                    self._repeat()
        note_repeats(Repeats())
        self._sharded.reshard()

    def _repeat(self) -> None:
        state = self._evaluator.state
        # A step that does more at some iterations must do so on all ranks.
        state.iteration, state.batch, state.output = self._steps, self._spare.copy(), None
        output = internals.step_of(self._evaluator)(self._evaluator, state.batch)
        # torch holds on to a collective until its result is used.
        map_tensors(local_part, output)

    def _agree_on_step(self, status: str) -> bool:
        """Whether there is another, since some rank has a batch."""
        is_first = not self._steps
        by_rank, digests = self._gather(_NEEDS_SPARE if is_first and status == _HAS_RUN_OUT else status)
        if _IS_TERMINATED in by_rank and set(by_rank) != {_IS_TERMINATED}:
            raise MismatchError(
                f"Only some ranks have terminated the evaluation:{table_by_rank(dict(enumerate(by_rank)))}\n"
                "To end a rank's evaluation early and keep its samples, call terminate_epoch()."
            )
        if _HAS_BATCH not in by_rank:
            return False

        without = frozenset(r for r, each in zip(self._job_ranks, by_rank, strict=True) if each != _HAS_BATCH)
        self._check_partners(without, digests)
        if _NEEDS_SPARE in by_rank:
            self._spare.borrow(self.channel, lender=by_rank.index(_HAS_BATCH))
        if is_first:
            self._sharded.prepare_for_inference_mode()
        self._steps += 1
        note_repeats(Repeats(without, status != _HAS_BATCH))
        return True

    def _gather(self, status: str) -> tuple[list[str], list[Any]]:
        """Each rank's status. With tensor parallelism also its partners, and a digest of its first batch."""
        partners, is_first = sorted(self._sharded.partners), not self._steps
        digest = fingerprint(self._evaluator.state.batch) if partners and is_first else None
        by_rank = self.channel.gather(f"step {self._steps + 1} of evaluate", (status, partners[:1], digest))
        return [each[0] for each in by_rank], [each[1:] for each in by_rank]

    def _check_partners(self, without: frozenset[int], reports: Sequence[Any]) -> None:
        """Every rank checks all sets of partners, so that all raise together."""
        teams: dict[int, dict[int, str | None]] = {}
        for rank, (firsts, digest) in zip(self._job_ranks, reports, strict=True):
            for first in firsts:
                teams.setdefault(first, {})[rank] = digest
        for team in teams.values():
            if (lacking := team.keys() & without) and (others := team.keys() - without):
                raise MismatchError(
                    f"The data has run out on {name_ranks(lacking)}, but not on {name_ranks(others)}. "
                    f"{_SAME_BATCHES}"
                )
        if unlike := [team for team in teams.values() if len(set(team.values())) > 1]:
            warnings.warn(
                f"The first batches of {name_ranks(unlike[0])} differ, which is right only if the model "
                f"gathers its inputs itself. {_SAME_BATCHES}",
                stacklevel=1,
            )
