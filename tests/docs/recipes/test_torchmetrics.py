"""The recipe for torchmetrics prints what its page says, which is what the definitions give."""

from statistics import mean

import pytest

from helpers import run_python
from manual import blocks, script_of

PAGE = "docs/recipes/torchmetrics.md"


def places_of_hits(query):
    ranked = sorted(range(10 * query, 10 * query + 10), key=lambda i: -(i * 37 % 101))
    return [place for place, i in enumerate(ranked, 1) if i % 3 == 0]


@pytest.mark.slow
def test_two_ranks_print_the_scores_of_all_queries(tmp_path):
    (command,), (shown,) = blocks(PAGE, "sh"), blocks(PAGE, "text")
    _, name = command.split()
    assert run_python(script_of(PAGE, tmp_path / name)) == shown

    queries = [places_of_hits(query) for query in range(7)]
    precision = mean(mean(hits / place for hits, place in enumerate(places, 1)) for places in queries)
    assert shown == f"MAP {precision:.4f}, MRR {mean(1 / places[0] for places in queries):.4f}\n"
