"""From texts to counts, which are all that the text metrics keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..core.inputs import Inputs
from ..core.tensors import describe, split_pair
from .sequences import Tokens

_PLAIN_TOKENS = frozenset({str, int, bytes})


@dataclass(frozen=True)
class Texts(Inputs):
    """``(y_pred, y)``: candidates, and a list of references for each. A text is a sequence of tokens."""

    def counts(self, candidate: Tokens, references: list[Tokens]) -> Sequence[Any]:
        """One sample's row of integers."""
        raise NotImplementedError

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        rows = []
        for candidate, references in paired(*split_pair(output)):
            tokens = _tokens(candidate, "A candidate")
            rows.append(self.counts(tokens, _references(references, tokens)))
        return (table_of(rows),)


def table_of(rows: Sequence[Any]) -> torch.Tensor:
    # NumPy reads nested lists several times as fast as torch.
    return torch.from_numpy(np.array(rows, dtype=np.int64))


def paired(y_pred: Any, y: Any) -> list[tuple[Any, Any]]:
    y_pred, y = _as_list(y_pred, "y_pred", "samples"), _as_list(y, "y", "samples")
    if len(y_pred) != len(y):
        raise ValueError(f"y_pred has {len(y_pred)} samples, but y has {len(y)}")
    return list(zip(y_pred, y, strict=True))


def _references(texts: Any, candidate: Tokens) -> list[Tokens]:
    references = [_tokens(text, "A reference") for text in _as_list(texts, "Each entry of y", "references")]
    if not references:
        raise ValueError("Each candidate needs at least one reference, got none")
    # With one level of lists missing, each word would pass for a reference made of letters.
    strings = [text for text in references if isinstance(text, str)]
    if strings and strings[0] and any(isinstance(token, str) and len(token) > 1 for token in candidate):
        raise TypeError(
            f"The candidate is a list of words, but a reference is the string {describe(strings[0])}. "
            "Each entry of y must be a list of references, and each of those a list of words."
        )
    return references


def _tokens(text: Any, name: str) -> Tokens:
    if isinstance(text, (str, bytes)):
        return text
    tokens = _as_list(text, name, "tokens")
    if _PLAIN_TOKENS.issuperset(map(type, tokens)):
        return tokens
    # Tensors are told apart by their identity, so no two of them would be the same token.
    values: list[Any] = [token.tolist() if torch.is_tensor(token) else token for token in tokens]
    if any(isinstance(value, list) for value in values):
        raise TypeError(f"{name} must be a flat list of tokens, but it holds lists")
    return values


def _as_list(value: Any, name: str, items: str) -> list[Any]:
    if type(value) is list:
        return value
    if isinstance(value, torch.Tensor | np.ndarray):
        value = value.tolist()
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise TypeError(f"{name} must be a list of {items}, got {describe(value)}")
    return list(value)
