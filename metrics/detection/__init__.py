"""Object detection, and mean average precision."""

__all__ = []
