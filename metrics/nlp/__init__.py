"""Metrics of text."""

from .bleu import Bleu
from .character_error_rate import CharacterErrorRate
from .perplexity import Perplexity
from .rouge import Rouge, RougeL, RougeN

__all__ = ["Bleu", "CharacterErrorRate", "Perplexity", "Rouge", "RougeL", "RougeN"]
