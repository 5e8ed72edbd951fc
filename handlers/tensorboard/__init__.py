"""Logs to TensorBoard. Only `handler` may be imported without tensorboardX and Pillow."""
