import random
import warnings
from collections import Counter
from fractions import Fraction
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from scipy import special

from catalogue import Row, exact_mean, seeded

WORDS = ["the", "cat", "sat", "on", "a", "mat"]


def translations(shortest=0):
    """Candidates, each with 1 to 3 references. All are damaged copies of one sentence."""
    rng = random.Random(0)

    def damaged(sentence):
        kept = sentence[: rng.randint(shortest, 16)]
        return [rng.choice(WORDS) if rng.random() < 0.2 else word for word in kept]

    sentences = [rng.choices(WORDS, k=12) for _ in range(41)]
    references = [[damaged(sentence) for _ in range(rng.randint(1, 3))] for sentence in sentences]
    return list(map(damaged, sentences)), references


def transcripts():
    candidates, references = translations()
    return [" ".join(words) for words in candidates], [" ".join(first) for first, *_ in references]


def logits(*shape, padding=-100):
    y = torch.randint(11, (41, *shape), generator=seeded(13))
    return torch.randn(41, 11, *shape, generator=seeded(14)) * 3, y.masked_fill(y == 3, padding)


def nltk_bleu(candidates, references, ngram, smooth, average):
    from nltk.translate import bleu_score

    def add_one_to_true_counts(precisions, hyp_len, **_):
        """NLTK counts an order that has no n-grams as having one."""
        proposed = [
            max(hyp_len - n, 0) if average == "macro" else p.denominator for n, p in enumerate(precisions)
        ]
        return [
            precisions[0],
            *((p.numerator + 1) / (d + 1) for p, d in zip(precisions[1:], proposed[1:], strict=True)),
        ]

    methods = bleu_score.SmoothingFunction()
    smoothing = {
        "no_smooth": methods.method0,
        "smooth1": methods.method1,
        "nltk_smooth2": methods.method2,
        "smooth2": add_one_to_true_counts,
    }[smooth]
    score = partial(bleu_score.corpus_bleu, weights=[1 / ngram] * ngram, smoothing_function=smoothing)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if average == "micro":
            return score(references, candidates)
        return exact_mean([score([r], [c]) for r, c in zip(references, candidates, strict=True)])


def nltk_error_rate(y_pred, y):
    from nltk import edit_distance

    return sum(map(edit_distance, y_pred, y)) / sum(map(len, y))


def nltk_word_error_rate(y_pred, y):
    return nltk_error_rate(*([text.split() for text in side] for side in (y_pred, y)))


def perplexity(scores, y, ignore_index=-100):
    picked = np.take_along_axis(special.log_softmax(scores, axis=1), y.clip(0)[:, None], 1)[:, 0]
    return np.exp(-exact_mean(picked[y != ignore_index]))


def common_subsequence(a, b):
    @cache
    def longest(i, j):
        if i == len(a) or j == len(b):
            return 0
        return 1 + longest(i + 1, j + 1) if a[i] == b[j] else max(longest(i + 1, j), longest(i, j + 1))

    return longest(0, 0)


def overlap(variant, candidate, reference):
    from nltk import ngrams

    if variant == "L":
        return common_subsequence(candidate, reference), len(candidate), len(reference)
    ours, theirs = (Counter(ngrams(text, variant)) for text in (candidate, reference))
    return sum(min(count, theirs[gram]) for gram, count in ours.items()), ours.total(), theirs.total()


def rouge(candidates, references, variants, multiref="average", alpha=0):
    means = {f"Rouge-{variant}-{letter}": 0 for variant in variants for letter in "PRF"}
    for variant, (candidate, texts) in product(variants, zip(candidates, references, strict=True)):
        overlaps = [overlap(variant, candidate, text) for text in texts]
        best = max(overlaps, key=lambda each: each[0] and Fraction(each[0], each[2]))
        common, *sizes = best if multiref == "best" else np.sum(overlaps, 0).tolist()
        if common:
            p, r = (Fraction(common, size) for size in sizes)
            for letter, score in {"P": p, "R": r, "F": p * r / ((1 - alpha) * p + alpha * r)}.items():
                means[f"Rouge-{variant}-{letter}"] += score / len(candidates)
    return means


def bleu_row(ngram, smooth, average):
    options = {"ngram": ngram, "smooth": smooth, "average": average}
    return Row(
        "Bleu",
        f"{ngram}-{smooth}-{average}",
        lambda m: m.Bleu(**options),
        # In a corpus, NLTK counts an n-gram for a candidate that is too short to have one.
        partial(translations, shortest=ngram if average == "micro" else 0),
        partial(nltk_bleu, **options),
        splits=(ngram, smooth) == (4, "smooth1"),
    )


def rouge_row(name, expected_variants, splits, **options):
    scoring = {key: options[key] for key in options.keys() & {"multiref", "alpha"}}
    return Row(
        name,
        "-".join(map(str, options.values())),
        lambda m: getattr(m, name)(**options),
        translations,
        partial(rouge, variants=expected_variants, **scoring),
        splits=splits,
    )


ROWS = [
    *(
        bleu_row(*options)
        for options in product(
            [1, 4], ["no_smooth", "smooth1", "nltk_smooth2", "smooth2"], ["macro", "micro"]
        )
    ),
    rouge_row("Rouge", [1, 2, 4, "L"], splits=True),
    rouge_row("Rouge", ["L", 3], splits=False, variants=["L", 3], multiref="best", alpha=0.5),
    rouge_row("RougeN", [2], splits=True, ngram=2, multiref="best", alpha=0.3),
    rouge_row("RougeN", [4], splits=False),
    rouge_row("RougeL", ["L"], splits=True, alpha=0.7),
    rouge_row("RougeL", ["L"], splits=False, multiref="best", alpha=1),
    Row("CharacterErrorRate", "", lambda m: m.CharacterErrorRate(), transcripts, nltk_error_rate),
    Row(
        "WordErrorRate", "", lambda m: m.WordErrorRate(), transcripts, nltk_word_error_rate, like_ignite=False
    ),
    Row("Perplexity", "sequences", lambda m: m.Perplexity(), partial(logits, 5), perplexity),
    Row("Perplexity", "tokens", lambda m: m.Perplexity(), logits, perplexity, splits=False),
    Row(
        "Perplexity",
        "ignore_index",
        lambda m: m.Perplexity(ignore_index=0),
        partial(logits, 2, 3, padding=0),
        partial(perplexity, ignore_index=0),
        splits=False,
    ),
]
