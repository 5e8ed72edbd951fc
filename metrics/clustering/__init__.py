"""Scores of a clustering."""

from .centroids import CalinskiHarabaszScore, DaviesBouldinScore
from .silhouette import SilhouetteScore

__all__ = ["CalinskiHarabaszScore", "DaviesBouldinScore", "SilhouetteScore"]
