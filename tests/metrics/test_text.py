import math
import random

import ignite.metrics
import nltk
import pytest
import torch
from ignite.engine import Engine

import instep.metrics
from instep.metrics import (
    Bleu,
    CharacterErrorRate,
    MetricGroup,
    Perplexity,
    Rouge,
    RougeL,
    RougeN,
    WordErrorRate,
)
from instep.metrics.nlp.sequences import (
    count_ngrams,
    edit_distance,
    longest_common_subsequence,
    shared_ngrams,
)

from catalogue import assert_close, seeded
from catalogue.text import WORDS, common_subsequence, logits, transcripts, translations
from helpers import error_of


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def attached(metric, outputs):
    engine = Engine(lambda _, output: output)
    metric.attach(engine, "result")
    return engine.run(outputs).metrics


def in_batches(y_pred, y, size=2):
    return [(y_pred[start : start + size], y[start : start + size]) for start in range(0, len(y), size)]


def test_sequence_algorithms_agree_with_plain_ones():
    rng = random.Random(0)
    for longest in [3] * 200 + [12] * 200 + [90] * 10:
        a, b = (rng.choices("abc", k=rng.randint(0, longest)) for _ in range(2))
        assert edit_distance(a, b) == nltk.edit_distance(a, b)
        assert longest_common_subsequence(a, b) == common_subsequence(a, b)


def test_shared_ngrams_agree_with_plain_counting():
    rng = random.Random(0)
    # With few letters most n-grams repeat, and with many none do.
    for letters in ["ab", "abcdef", "abcdefghijklmnopqrstuvwxyz"] * 200:
        texts = [rng.choices(letters, k=rng.randint(0, 12)) for _ in range(rng.randint(2, 4))]
        for n in 1, 2, 3:
            proposed, *wanted = (list(nltk.ngrams(text, n)) for text in texts)
            shared = [min(proposed.count(each), max(w.count(each) for w in wanted)) for each in set(proposed)]
            assert shared_ngrams(texts[0], texts[1:], n) == sum(shared)
            assert count_ngrams(texts[0], n) == len(proposed)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("Bleu", lambda: translations(shortest=1)),
        ("Rouge", lambda: translations(shortest=1)),
        ("CharacterErrorRate", transcripts),
        ("Perplexity", lambda: logits(5)),
    ],
)
def test_attached_as_in_ignite(name, data, as_dict):
    outputs = [{"y_pred": y_pred, "y": y} if as_dict else (y_pred, y) for y_pred, y in in_batches(*data())]
    ours, theirs = (attached(getattr(m, name)(), outputs) for m in (instep.metrics, ignite.metrics))
    assert_close(ours, theirs, 1e-5, typed=True)


@pytest.mark.parametrize(
    "as_text",
    [
        lambda ids: ids,
        tuple,
        lambda ids: "".join(map(str, ids)),
        torch.tensor,
        lambda ids: list(torch.tensor(ids)),
        lambda ids: torch.tensor(ids).numpy(),
    ],
    ids=["ints", "tuple", "string", "tensor", "list of tensors", "array"],
)
def test_any_kind_of_token_gives_the_same(as_text):
    def group():
        return MetricGroup({"bleu": Bleu(smooth="smooth1"), "rouge": Rouge()})

    def converted(words):
        return as_text(list(map(WORDS.index, words)))

    candidates, references = translations()
    batches = in_batches(
        list(map(converted, candidates)), [list(map(converted, each)) for each in references]
    )
    assert attached(group(), [([], []), *batches])["result"] == computed(group(), (candidates, references))


def test_lists_of_tensors_that_differ_in_length():
    candidates = [torch.tensor([1, 2]), torch.tensor([3])]
    references = [torch.tensor([[1, 2, 3, 4]]), torch.tensor([[3]])]
    assert attached(RougeL(), [(candidates, references)])["Rouge-L-R"] == 0.75
    assert attached(MetricGroup({"l": RougeL()}), [(candidates, references)])["l"]["Rouge-L-R"] == 0.75


def test_empty_texts():
    assert computed(Bleu(smooth="smooth2"), ([[]], [[["a"]]])) == 0
    assert set(computed(Rouge(multiref="best"), ([[], ["a"]], [[["a"]], [[]]])).values()) == {0}
    assert computed(CharacterErrorRate(), ("", "")) == 0
    assert computed(CharacterErrorRate(), ("abc", "")) == 1


def test_two_strings_are_one_sample():
    assert attached(CharacterErrorRate(), [("naïve", "naive"), ("", "cat")]) == {"result": 0.5}


def test_padding_does_not_change_perplexity():
    scores, y = logits(5)
    expected = computed(Perplexity(), (scores, y))
    padded = (
        torch.nn.functional.pad(scores, (0, 2), value=math.nan),
        torch.nn.functional.pad(y, (0, 2), value=-100),
    )
    assert computed(Perplexity(), padded) == expected

    unpadded = [(s[:, t != -100], t[t != -100]) for s, t in zip(scores, y, strict=True)]
    assert attached(Perplexity(), [tuple(map(list, zip(*unpadded, strict=True)))])["result"] == expected


def test_perplexity_of_a_large_vocabulary_in_low_precision():
    scores = (torch.randn(3, 50_000, generator=seeded(0)) * 4).bfloat16()
    y = torch.tensor([0, 7, 49_999])
    expected = torch.nn.functional.cross_entropy(scores.double(), y).exp().item()
    result = computed(Perplexity(), (scores, y))
    assert result == pytest.approx(expected, rel=1e-12)
    assert result == computed(Perplexity(), *in_batches(scores, y, size=1))


def test_perplexity_at_the_extremes():
    scores = [[1e30, 1e30, -math.inf]]
    assert computed(Perplexity(), (scores, [0])) == 2
    assert computed(Perplexity(), (scores, [2])) == math.inf
    with pytest.warns(RuntimeWarning, match="NaN or \\+inf: 1 on rank 0"):
        assert math.isnan(computed(Perplexity(), ([[0.0, math.nan]], [0])))
    assert "tokens outside 0 to 2, such as 3" in error_of(computed, Perplexity(), (scores, [3]))
    assert error_of(computed, Perplexity(), (scores, [-100])).startswith("NotComputableError")


@pytest.mark.parametrize(
    ("metric", "output", "message"),
    [
        (Bleu, ([["a"], ["b"]], [[["a"]]]), "y_pred has 2 samples, but y has 1"),
        (Bleu, ([["a"], ["b"]], [[["a"]], []]), "at least one reference"),
        (Bleu, ([["the", "cat"]], [["the", "cat"]]), "a reference is the string 'the'"),
        (Bleu, ([[1, 2]], [[1, 2]]), "A reference must be a list of tokens, got 1"),
        (Rouge, ("the cat", "the cat"), "y_pred must be a list of samples, got 'the cat'"),
        (Rouge, (["the cat"], ["the cat"]), "Each entry of y must be a list of references"),
        (Rouge, ([[["a"]]], [[["a"]]]), "A candidate must be a flat list of tokens"),
        (CharacterErrorRate, (["a", 1], ["a", "b"]), "Each sample must be a string, got 1"),
        (CharacterErrorRate, ("ab", ["a", "b"]), "y_pred has 1 samples, but y has 2"),
        (Perplexity, (torch.ones(2, 3, 7), torch.ones(2, 3).long()), "got (2, 3, 7) and (2, 3)"),
        (Perplexity, (torch.ones(2, 7), torch.ones(2)), "integer ids"),
    ],
)
def test_a_bad_batch_raises_and_adds_nothing(metric, output, message):
    metric = metric()
    assert message in error_of(metric.update, output)
    assert error_of(metric.compute).startswith("NotComputableError")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bleu(ngram=0), "ngram must be at least 1"),
        (lambda: Bleu(smooth="smooth3"), "smooth must be one of"),
        (lambda: Bleu(average="mean"), "average must be one of"),
        (lambda: Rouge(variants=["W"]), "got 'W'"),
        (lambda: RougeN(ngram=0), "ngram must be at least 1"),
        (lambda: RougeL(multiref="worst"), "multiref must be one of"),
        (lambda: RougeL(alpha=2), "alpha must be at most 1"),
    ],
)
def test_bad_arguments(build, message):
    assert error_of(build).startswith("ValueError")
    assert message in error_of(build)


@pytest.mark.parametrize(
    ("y_pred", "y", "expected"),
    [
        ("a b c", "a x c d", 1 / 2),
        (" a\tb\n", "a  b", 0),
        ("Cat sat.", "cat sat", 1),
        ("a b c d", "a", 3),
        (["", "a b"], ["a b", "a b"], 1 / 2),
        ("a", " ", 1),
        ("", " ", 0),
    ],
)
def test_word_error_rate_counts_edits_of_words(y_pred, y, expected):
    metric = WordErrorRate()
    metric.update((y_pred, y))
    assert metric.compute() == expected


def test_word_error_rate_refuses_lists_of_words_and_changes_nothing():
    metric = WordErrorRate()
    metric.update(("a b", "a c"))
    with pytest.raises(TypeError, match="must be a string"):
        metric.update(([["a", "b"]], [["a", "b"]]))
    assert metric.compute() == 1 / 2


def test_the_two_error_rates_share_no_counts_in_a_group():
    group = MetricGroup({"characters": CharacterErrorRate(), "words": WordErrorRate()})
    group.update(("the cat", "the car"))
    assert group.compute() == {"characters": 1 / 7, "words": 1 / 2}
