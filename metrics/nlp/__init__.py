"""Metrics of text."""

from .bleu import Bleu
from .error_rates import CharacterErrorRate, WordErrorRate
from .perplexity import Perplexity
from .rouge import Rouge, RougeL, RougeN

__all__ = ["Bleu", "CharacterErrorRate", "Perplexity", "Rouge", "RougeL", "RougeN", "WordErrorRate"]
