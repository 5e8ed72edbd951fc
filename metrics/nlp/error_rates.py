"""The error rates of characters and of words."""

from dataclasses import dataclass
from typing import Any

import torch

from ..core.inputs import Batch, Inputs
from ..core.metric import Metric, Terms, Totals
from ..core.tensors import describe, split_pair
from ..exact import divide
from ..statistics import Count
from .inputs import paired, table_of
from .sequences import edit_distance


@dataclass(frozen=True)
class _Strings(Inputs):
    """Two strings, or two lists of them. Gives each sample's edits and the length of its reference."""

    in_words: bool = False

    def unpack(self, output: Any) -> tuple[torch.Tensor, ...]:
        sides = split_pair(output, self.takes_extras)
        pairs = paired(*([side] if isinstance(side, str) else side for side in sides))
        for text in (text for pair in pairs for text in pair):
            if not isinstance(text, str):
                raise TypeError(f"Each sample must be a string, got {describe(text)}")
        if self.in_words:
            pairs = [(predicted.split(), reference.split()) for predicted, reference in pairs]
        rows = [(edit_distance(reference, predicted), len(reference)) for predicted, reference in pairs]
        return (table_of(rows),)


class _ErrorRate(Metric):
    terms_are_per_sample = True
    _length_name: str
    """The name under which the references' length is stored."""

    def terms(self, batch: Batch) -> Terms:
        edits, lengths = batch.tensors[0].unbind(1)
        return {"edits": Count(edits), self._length_name: Count(lengths)}

    def formula(self, total: Totals) -> Any:
        length = getattr(total, self._length_name)
        return divide(total.edits, length) if length else float(total.edits > 0)


class CharacterErrorRate(_ErrorRate):
    """The character error rate (CER): all edits over all characters of the references, as a float.

    An edit inserts, deletes or replaces one character of ``y_pred``. It takes ``(y_pred, y)`` as two strings,
    or as two lists of strings. If all references are empty, the result is 1 if there is any edit, and
    otherwise 0.

    >>> metric = CharacterErrorRate()
    >>> metric.update((["kitten", "a"], ["sitting", "a"]))
    >>> metric.compute()
    0.375
    """

    inputs = _Strings(takes_extras=True)
    _length_name = "characters"


class WordErrorRate(_ErrorRate):
    """The word error rate (WER): all edits over all words of the references, as a float.

    An edit inserts, deletes or replaces one word of ``y_pred``. It takes ``(y_pred, y)`` as two strings, or
    as two lists of strings, and splits them at whitespace. Case and punctuation count. If no reference has a
    word, the result is 1 if there is any edit, and otherwise 0.

    >>> metric = WordErrorRate()
    >>> metric.update((["the cat sat", "on a mat"], ["the cat sat down", "on the red mat"]))
    >>> metric.compute()
    0.375
    """

    inputs = _Strings(in_words=True, takes_extras=True)
    _length_name = "words"
