"""What a metric of your own accepts, and how its ``terms`` sees it."""

from .core.inputs import Batch, Inputs, PairBatch, Pairs, Vectors, shapes_of

__all__ = ["Batch", "Inputs", "PairBatch", "Pairs", "Vectors", "shapes_of"]
