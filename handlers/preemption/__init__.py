"""Saving and stopping at a scheduler's notice."""
