"""Metrics of rankings, as recommender systems make them."""

from .ranking import NDCG, HitRate

__all__ = ["NDCG", "HitRate"]
