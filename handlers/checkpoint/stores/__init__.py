"""Places for checkpoints."""
