"""Saving and stopping at a scheduler's notice."""

from .handler import Preemption

__all__ = ["Preemption"]
