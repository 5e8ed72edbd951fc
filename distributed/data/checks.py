"""What the loaders need to be alike on all ranks, and what to do where it is not."""

from typing import Any

from ..exchange.assumptions import Assumption
from .fingerprints import contents_of, split_of

_SAME_OR_SHARDED = "Give every rank the same data, or pass sharded=True if each holds its own part."
_SAME_SPLIT = (
    "Split alike on all ranks, as random_split does with generator=torch.Generator().manual_seed(0)."
)

SEED = Assumption(
    "the seed of train_loader",
    "So some samples are repeated and others left out. Pass one seed: each rank gets its own share of a "
    "batch. For random streams that differ by rank, use parallelize(seed=).",
)
EPOCH = Assumption(
    "the epoch of train_loader",
    "So some samples are repeated and others left out. Each pass is a new epoch, also one that only peeks: "
    "afterwards call set_epoch on all ranks.",
    may_change=True,
)


def batch_size(loader: str) -> Assumption:
    return Assumption(f"the batch size of {loader}", "Pass one batch_size on all ranks.", is_vital=True)


def sharding(loader: str) -> Assumption:
    return Assumption(f"whether {loader} is sharded", "Pass sharded= alike on all ranks.", is_vital=True)


def length(loader: str) -> Assumption:
    return Assumption(f"the length of {loader}'s data set", _SAME_OR_SHARDED, is_vital=True)


def first_batch(loader: str) -> Assumption:
    cure = f"Each rank keeps only its share of the stream, so samples are lost. {_SAME_OR_SHARDED}"
    return Assumption(f"the first batch of {loader}'s stream", cure, may_change=True)


def sampler_order(seed: int, epoch: int) -> Assumption:
    """Another seed or epoch gives another order, and has a warning of its own."""
    return Assumption(
        f"the order that train_loader's sampler gives for seed {seed} and epoch {epoch}",
        "It must give the global order. Let it draw from the default generators of torch, NumPy or random, "
        "or seed its own alike on all ranks. If it splits by rank, pass sharded=True.",
        is_vital=True,
        may_change=True,
    )


def about_dataset(loader: str, dataset: Any, must_be_same_split: bool) -> dict[Assumption, object]:
    """For one that has indices."""
    split = Assumption(
        f"the split that {loader} reads", f"{_SAME_SPLIT} {_SAME_OR_SHARDED}", must_be_same_split
    )
    contents = Assumption(
        f"what is in {loader}'s data set",
        f"So some samples are repeated and others left out. Sort any list of files. {_SAME_OR_SHARDED}",
    )
    facts = {
        length(loader): f"{len(dataset)} samples",
        split: split_of(dataset),
        contents: contents_of(dataset),
    }
    return {assumption: value for assumption, value in facts.items() if value is not None}
