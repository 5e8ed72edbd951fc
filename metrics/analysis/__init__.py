"""Wrappers that weigh, slice and resample the samples of another metric."""
