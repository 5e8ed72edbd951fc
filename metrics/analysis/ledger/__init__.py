"""Statistics that are kept apart by keys: the slice, the cluster or the sample that they came from."""
