"""Texts, and the logits of a language model."""

from functools import partial

import data
import torcheval.metrics as te
import torchmetrics.text as tm
from libraries import like_ignite, namesakes, peer
from row import LARGE, SMALL, Row, by
from torchmetrics.text.rouge import ROUGEScore

import instep.metrics


def rows(device):
    yield from _of_texts(device, SMALL, 8, 12, updates=50)
    yield from _of_texts(device, LARGE, 32, 200, updates=2)
    yield _error_rate(device, SMALL, 8, 8, updates=30)
    yield _error_rate(device, LARGE, 16, 60, updates=2)
    yield _word_error_rate(device, SMALL, 8, 12, updates=50)
    yield _word_error_rate(device, LARGE, 32, 200, updates=1)
    yield _perplexity(device, SMALL, 64, 100, updates=500)
    yield _perplexity(device, LARGE, 512, 50257, updates=2, floor=0.3)


def _of_texts(device, size, batch, words, updates):
    def row(name, uses, work=""):
        draw = partial(data.texts, batch, words)
        return Row(name, f"{work}{batch} texts of {words} words", size, draw, uses, updates)

    def rouge(name, variants, **arguments):
        theirs = ROUGEScore(
            rouge_keys=tuple(f"rouge{each}" for each in variants), normalizer=str, tokenizer=str.split
        )
        ours = namesakes(name, device, alpha=0.5, **arguments)
        return [*ours, peer(theirs, device, arguments=_as_strings, result=_with_ignites_keys)]

    corpus = [
        peer(metric, device, arguments=_as_strings) for metric in (tm.BLEUScore(), te.BLEUScore(n_gram=4))
    ]
    yield row("Bleu", [*namesakes("Bleu", device, average="micro"), *corpus], "micro, ")
    yield row("Bleu", namesakes("Bleu", device), "macro, ")
    yield row("Rouge", rouge("Rouge", [1, 2, 4, "L"]))
    yield row("RougeN", rouge("RougeN", [2], ngram=2), "bigrams, ")
    yield row("RougeL", rouge("RougeL", ["L"]))


def _as_strings(batch):
    candidates, references = batch
    return list(map(" ".join, candidates)), [list(map(" ".join, each)) for each in references]


def _with_ignites_keys(scores):
    """From "rouge2_recall" to "Rouge-2-R"."""
    parts = {key: key.removeprefix("rouge").split("_") for key in scores}
    return {f"Rouge-{variant}-{kind[0].upper()}": scores[key] for key, (variant, kind) in parts.items()}


def _error_rate(device, size, batch, words, updates):
    uses = [*namesakes("CharacterErrorRate", device), peer(tm.CharErrorRate(), device)]
    draw = partial(data.transcripts, batch, words)
    return Row("CharacterErrorRate", f"{batch} texts of {words} words", size, draw, uses, updates)


def _word_error_rate(device, size, batch, words, updates):
    peers = [peer(metric, device) for metric in (tm.WordErrorRate(), te.WordErrorRate())]
    uses = [like_ignite(instep.metrics.WordErrorRate(device=device)), *peers]
    draw = partial(data.transcripts, batch, words)
    return Row("WordErrorRate", f"{batch} texts of {words} words", size, draw, uses, updates)


def _perplexity(device, size, *shape, **options):
    def as_one_sequence(batch):
        return [tensor[None] for tensor in batch]

    peers = [peer(metric, device, arguments=as_one_sequence) for metric in (tm.Perplexity(), te.Perplexity())]
    uses = [*namesakes("Perplexity", device), *peers]
    return Row("Perplexity", by(*shape), size, partial(data.scores, *shape), uses, **options)
