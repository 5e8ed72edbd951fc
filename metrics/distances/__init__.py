"""Distances between vectors, and between distributions."""
