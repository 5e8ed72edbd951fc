"""Differences between subgroups."""

__all__ = []
