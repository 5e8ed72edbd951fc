"""HSIC and MMD."""

__all__ = []
