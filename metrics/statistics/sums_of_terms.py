"""Sums of elementwise terms that are added as they are made, so that no tensor of them all is needed."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from ..kernels.loading import kernels_serve
from ..kernels.rows import Term
from ..kernels.sums import add_terms
from ..row_sums import each_term
from .sums import LENGTH_OF_TABLE, TERMS_IN_CACHE, Accumulator, Sum


def sum_of(terms: Sequence[Term], *tensors: torch.Tensor) -> Sum:
    """Of those functions of the tensors' elements, in float64."""
    are_vectors_on_host = all(each.is_cpu and each.ndim == 1 for each in tensors)
    return SumOfTerms(terms, tensors) if are_vectors_on_host else Sum(*_values_of(terms, tensors))


class SumOfTerms(Sum):
    def __init__(self, terms: Sequence[Term], vectors: Sequence[torch.Tensor]) -> None:
        self._functions, self._vectors = terms, vectors

    @cached_property
    def _terms(self) -> list[torch.Tensor]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """For a wrapper, which needs each sample's own."""
        return [each_term(term, *self._vectors) for term in self._functions]

    def _is_on_host(self) -> bool:
        return True

    def _zero(self) -> Accumulator:
        return Accumulator(np.zeros(LENGTH_OF_TABLE, np.int64))

    def _add_terms_to(self, state: Accumulator) -> Accumulator:
        count, has_kernels = self._vectors[0].shape[0], kernels_serve(*self._vectors)
        for term in self._functions:
            done = add_terms(state.make_room(count), term, self._vectors) if has_kernels else 0
            for start in range(done, count, TERMS_IN_CACHE):
                pieces = [vector[start : start + TERMS_IN_CACHE] for vector in self._vectors]
                Sum(*_values_of([term], pieces))._add_terms_to(state)
        return state


def _values_of(terms: Sequence[Term], vectors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    in_float64 = [vector.double() for vector in vectors]
    return [term(*in_float64) for term in terms]
