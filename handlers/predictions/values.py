"""Turns what a step gives into arrays on the host, which share no memory with it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from ...common.columns import Column, is_list_of_samples, read_column
from ...distributed.backends.torch.dtensors import awaited, gathered, is_dtensor
from .schema import has_long_ints


def label(name: str) -> str:
    return f"Predictions' column {name!r}"


def read_columns(columns: Mapping[str, Column], output: Any) -> dict[str, Any]:
    """Their values as they come. A dict gives a column ``name/key`` for each of its keys."""
    found = {}
    for name, column in columns.items():
        for full_name, values in _flattened(name, read_column(label(name), column, output)):
            if full_name in found:
                raise ValueError(f"Predictions has two columns named {full_name!r}. Rename one.")
            found[full_name] = values
    return found


def as_array(name: str, values: Any) -> np.ndarray:
    """Of numbers or of strings. A single value gives one without dimensions."""
    if isinstance(values, torch.Tensor):
        values = _on_host(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "OUT":
        values = values.tolist()
    if isinstance(values, str | os.PathLike):
        return _strings(name, [values]).reshape(())
    if isinstance(values, Sequence) and not isinstance(values, bytes):
        return _from_samples(name, values)
    if isinstance(values, np.ma.MaskedArray):
        raise TypeError(f"{label(name)} is a masked array, whose mask would be lost. Give its filled().")
    array = np.array(values)
    if array.dtype.kind in "OU" and array.ndim:
        return _from_samples(name, array.tolist())
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        raise TypeError(
            f"{label(name)} must have real numbers, bools or strings, got {values!r:.80}. "
            "Give a function that converts them."
        )
    # pandas and Parquet do little with half precision. Widening changes no value.
    return array.astype("float32" if array.dtype.name == "float16" else array.dtype.name, copy=False)


def with_one_length(arrays: Mapping[str, np.ndarray], samples: int | None) -> dict[str, np.ndarray]:
    """``samples`` is the size of the batch, if that is known."""
    lengths = {name: len(array) for name, array in arrays.items() if array.ndim}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"Predictions' columns need a value for each sample, but have the lengths {lengths}")
    singles = [name for name in arrays if name not in lengths]
    # squeeze() also takes the batch dimension from a last batch of one.
    if singles and next(iter(lengths.values()), samples) != 1:
        raise ValueError(
            f"{label(singles[0])} needs a value for each sample, but has one for the whole batch. "
            'For a loss, pass reduction="none".'
        )
    return {name: np.atleast_1d(array) for name, array in arrays.items()}


def _flattened(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    if is_list_of_samples(values) and values:
        if any(sample.keys() != values[0].keys() for sample in values):
            raise ValueError(f"{label(name)} has a dict for each sample, but their keys differ")
        values = {key: [sample[key] for sample in values] for key in values[0]}
    if not isinstance(values, Mapping):
        yield name, values
    elif not values:
        raise ValueError(f"{label(name)} is an empty dict")
    else:
        for key, inner in values.items():
            yield from _flattened(f"{name}/{key}", inner)


def _on_host(tensor: torch.Tensor) -> Any:
    if tensor.is_nested:
        return list(tensor.unbind())
    # A subclass such as MONAI's MetaTensor would carry its metadata through every operation.
    plain = gathered(tensor) if is_dtensor(tensor) else awaited(tensor)
    host = plain.detach().cpu().to_dense().as_subclass(torch.Tensor)
    return (host.float() if host.is_floating_point() and host.itemsize < 4 else host).numpy(force=True)


def _from_samples(name: str, samples: Sequence[Any]) -> np.ndarray:
    if samples and all(isinstance(each, str | os.PathLike) for each in samples):
        return _strings(name, samples)
    kinds = set(map(type, samples))
    if kinds in ({float}, {bool}, set()):
        return np.array(samples)
    if any(isinstance(each, Integral) and not -(2**63) <= int(each) < 2**63 for each in samples):
        raise ValueError(f"{label(name)} has an integer beyond int64. Give it as a string.")
    if kinds == {int}:
        return np.array(samples, np.int64)

    arrays = [as_array(name, each) for each in samples]
    if any(each.dtype == object for each in arrays):
        raise TypeError(
            f"{label(name)} must have one string for each sample or none, got {samples!r:.80}. "
            "Join a sample's strings into one."
        )
    if len(shapes := {each.shape for each in arrays}) > 1:
        raise ValueError(
            f"{label(name)} has values of the shapes {sorted(shapes)!s:.80}. Pad them to one shape, or make "
            "a string of each."
        )
    stacked = np.stack(arrays)
    if stacked.dtype.kind == "f" and any(map(has_long_ints, arrays)):
        raise ValueError(
            f"{label(name)} has floats, and integers that no float holds. Convert them to one type."
        )
    return stacked


def _strings(name: str, samples: Sequence[Any]) -> np.ndarray:
    # str() of an enum of strings would give its name.
    strings = [str.__str__(os.fsdecode(each)) for each in samples]
    try:
        "".join(strings).encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{label(name)} has a string with {error.object[error.start]!r}, which is no character. "
            "For a file name that is not UTF-8, give its ascii()."
        ) from None
    return np.array(strings, object)
