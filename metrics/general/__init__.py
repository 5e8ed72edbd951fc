"""Metrics of any task: losses, averages, throughput, and functions of all samples."""
