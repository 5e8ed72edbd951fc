"""What two sequences of tokens have in common."""

import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce

Tokens = Sequence[Hashable]


def count_ngrams(tokens: Tokens, n: int) -> int:
    return len(tokens) - n + 1 if n <= len(tokens) else 0


def shared_ngrams(candidate: Tokens, references: Sequence[Tokens], n: int) -> int:
    """How many of the candidate's are in a reference, each no more often than in any one of them."""
    proposed = list(_ngrams(candidate, n))
    unmatched = set(proposed)
    if len(unmatched) == len(proposed):
        # None repeats, so there is nothing to count.
        for reference in references:
            unmatched.difference_update(_ngrams(reference, n))
        return len(proposed) - len(unmatched)
    times = Counter(proposed)
    found = [Counter(filter(times.__contains__, _ngrams(reference, n))) for reference in references]
    allowed = reduce(operator.or_, found)
    return sum([most if most < times[ngram] else times[ngram] for ngram, most in allowed.items()])


def longest_common_subsequence(a: Tokens, b: Tokens) -> int:
    """Its length. A row of the usual table is one integer, with a 0 bit wherever the row rises."""
    places, row = _places(a), (every_place := (1 << len(a)) - 1)
    for token in b:
        matches = row & places.get(token, 0)
        row = ((row + matches) | (row - matches)) & every_place
    return len(a) - row.bit_count()


def edit_distance(a: Tokens, b: Tokens) -> int:
    """Levenshtein's, by Myers' method: a column of the usual table is the bits where it rises and falls."""
    places, every_place = _places(a), (1 << len(a)) - 1
    rises, falls = every_place, 0
    for token in b:
        matches = places.get(token, 0) | falls
        same_as_diagonal = (((matches & rises) + rises) ^ rises) | matches
        rises_across = (falls | ~(same_as_diagonal | rises)) << 1 | 1
        falls_across = (rises & same_as_diagonal) << 1
        rises = (falls_across | ~(same_as_diagonal | rises_across)) & every_place
        falls = rises_across & same_as_diagonal & every_place
    return len(b) + rises.bit_count() - falls.bit_count()


def _ngrams(tokens: Tokens, n: int) -> Iterable[Hashable]:
    if n > len(tokens):
        return ()
    return tokens if n == 1 else zip(*[tokens[start:] for start in range(n)], strict=False)


def _places(tokens: Tokens) -> dict[Hashable, int]:
    """For each token, a bit for each place where it is."""
    places: dict[Hashable, int] = {}
    for place, token in enumerate(tokens):
        places[token] = places.get(token, 0) | 1 << place
    return places
