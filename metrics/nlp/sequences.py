"""What two sequences of tokens have in common."""

from collections import Counter
from collections.abc import Hashable, Sequence

Tokens = Sequence[Hashable]


def ngrams(tokens: Tokens, n: int) -> Counter[tuple[Hashable, ...]]:
    if n > len(tokens):
        return Counter()
    return Counter(zip(*(tokens[start:] for start in range(n)), strict=False))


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


def _places(tokens: Tokens) -> dict[Hashable, int]:
    """For each token, a bit for each place where it is."""
    places: dict[Hashable, int] = {}
    for place, token in enumerate(tokens):
        places[token] = places.get(token, 0) | 1 << place
    return places
