"""Logs to TensorBoard. Only `handler` may be imported without tensorboardX and Pillow."""

from .handler import TensorBoard

__all__ = ["TensorBoard"]
