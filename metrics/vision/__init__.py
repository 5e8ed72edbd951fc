"""The quality of images."""
