"""What happened in a run, as plain lines."""

from .handler import TextLog

__all__ = ["TextLog"]
