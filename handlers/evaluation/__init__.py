"""Evaluation on all ranks, alone or during training."""
