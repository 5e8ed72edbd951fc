"""The readings of each rank's GPU."""
