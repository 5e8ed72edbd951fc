import numpy as np
import torch
from sklearn import metrics as sk

from catalogue import seeded
from catalogue.classification import row

TOP_K = [5, 1, 3]


def graded():
    """Relevances from 0 to 4, of which most are 0. Some users have no relevant item."""
    relevance = torch.rand(41, 7, generator=seeded(12)) * 4
    relevance *= torch.rand(41, 7, generator=seeded(13)) < 0.3
    return torch.randn(41, 7, generator=seeded(14)), relevance


def hit_rate(top_k, everyone=False):
    def reference(scores, y):
        ranked = np.take_along_axis(y, np.argsort(-scores), 1)[everyone | (y > 0).any(1)]
        return [(ranked[:, :k] > 0).any(1).mean() for k in sorted(top_k)]

    return reference


def ndcg(top_k, everyone=False, threshold=1.0, gain=lambda y: 2**y - 1):
    def reference(scores, y):
        users = everyone | (y >= threshold).any(1)
        gains = np.where(y >= threshold, gain(y), 0)
        return [sk.ndcg_score(gains[users], scores[users], k=k) for k in sorted(top_k)]

    return reference


ROWS = [
    row("HitRate", graded, hit_rate(TOP_K), top_k=TOP_K, splits=True),
    row("HitRate", graded, hit_rate([1])),
    row("HitRate", graded, hit_rate([2], everyone=True), top_k=2, ignore_zero_hits=False),
    row("NDCG", graded, ndcg(TOP_K), top_k=TOP_K, splits=True),
    row("NDCG", graded, ndcg([2, 9], everyone=True), top_k=[2, 9], ignore_zero_hits=False),
    row("NDCG", graded, ndcg([3], threshold=2.5), top_k=[3], relevance_threshold=2.5),
    row("NDCG", graded, ndcg([3], gain=lambda y: y), top_k=[3], gain_function="linear_rank"),
]
