"""MONAI's transforms have generators of their own, and may make several samples of one image."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...common.nested import is_plain_row, leaves

_HOLD_NO_TRANSFORMS = (torch.Tensor, type, ModuleType, FunctionType)


def random_transforms(dataset: Any) -> list[Any]:
    """In an order that repeats, a composition before its parts."""
    return [each for each in _monais_objects(dataset) if hasattr(each, "set_random_state")]


def seed(transforms: Sequence[Any], entropy: Sequence[int]) -> None:
    if transforms:
        # A child of the batch's seeds, so that they do not repeat the draws of NumPy's global generator.
        seeds = np.random.SeedSequence(entropy, spawn_key=(1,)).generate_state(len(transforms))
        for transform, each in zip(transforms, seeds.tolist(), strict=True):
            transform.set_random_state(seed=each)


def collate_for(dataset: Any) -> Callable[[list[Any]], Any]:
    if not (found := list(_monais_objects(dataset))):
        return _collate_whole
    return partial(_collate, any(isinstance(each, torch.utils.data.Dataset) for each in found))


def _collate(is_monais_dataset: bool, samples: list[Any]) -> Any:
    first = samples[0]
    # MONAI takes any list for crops, but another data set's list is rather an input and its target.
    if isinstance(first, list) and not is_monais_dataset and not all(isinstance(x, Mapping) for x in first):
        return _collate_whole(samples)
    return _monais_collate(samples)


def _collate_whole(samples: list[Any]) -> Any:
    """As torch does, but that would give every MetaTensor of the batch the first one's name and affine."""
    meta_tensor = getattr(sys.modules.get("monai.data"), "MetaTensor", None)
    if meta_tensor and any(isinstance(leaf, meta_tensor) for _, leaf in leaves(samples[0], is_plain_row)):
        return _monais_collate([[sample] for sample in samples])
    return default_collate(samples)


def _monais_collate(samples: list[Any]) -> Any:
    from monai.data.utils import list_data_collate  # pyright: ignore[reportMissingImports]

    return list_data_collate(samples)


def _monais_objects(dataset: Any) -> Iterator[Any]:
    """Those in its lists and attributes, at any depth, as MONAI's own loader finds them."""
    if "monai" not in sys.modules:
        return
    waiting, seen = [dataset], set()
    while waiting:
        each = waiting.pop()
        is_sequence = isinstance(each, list | tuple)
        is_object = hasattr(each, "__dict__") and not isinstance(each, _HOLD_NO_TRANSFORMS)
        if (is_sequence or is_object) and id(each) not in seen:
            seen.add(id(each))
            waiting.extend(each if is_sequence else vars(each).values())
            if any(base.__module__.startswith("monai.") for base in inspect.getmro(type(each))):
                yield each
