"""Quicker ways, on the CPU, to the same bits as torch gives. Numba compiles them, if it is installed."""
