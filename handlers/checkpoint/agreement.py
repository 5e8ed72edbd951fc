"""What the ranks' Checkpoints must have in common."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.nested import spell
from ...distributed.errors import table_by_rank
from .naming import Naming
from .payload import objects_in
from .retention import Retention


def describe(
    naming: Naming, retention: Retention, writer: int, has_record: bool, options: Mapping[str, Any]
) -> str:
    """The tag of its exchanges. It holds all by which a rank decides whether to save, and what to send.

    ``options`` are the other arguments, each None where it is the default.
    """
    unusual = {
        f"mode={retention.mode!r}": retention.mode,
        "greater_or_equal=True": retention.mode and retention.greater_or_equal,
        f"save_on_rank={writer}": writer,
        **{f"{name}={value}": True for name, value in options.items() if value is not None},
    }
    arguments = [repr(naming.series), f"n_saved={retention.n_saved}", *filter(unusual.get, unusual)]
    return f"Checkpoint({', '.join(arguments)}){' of a trainer, in a folder' * has_record}"


def keys_of(objects: Mapping[str, Any]) -> list[str]:
    return sorted(spell(place) for place, _ in objects_in(objects))


def warn_if_keys_differ(by_rank: Sequence[Sequence[str]], writer: int, resumes: bool) -> bool:
    """Returns whether it warned. What the writer alone has is saved well, but resumes on no other rank."""
    written = set(by_rank[writer])
    if all(set(keys) == written if resumes else set(keys) <= written for keys in by_rank):
        return False
    table = table_by_rank({rank: ", ".join(keys) for rank, keys in enumerate(by_rank)})
    warnings.warn(
        f"The ranks have different keys in to_save. Only those of rank {writer} are saved, and a rank "
        f"restores only its own. Give all ranks the same:{table}",
        stacklevel=1,
    )
    return True
