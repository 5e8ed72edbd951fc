"""Scores of a clustering."""

__all__ = []
