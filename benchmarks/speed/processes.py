"""For what can be measured only once in a process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def in_a_new_process(function, *arguments):
    """It is forked, to save the imports. So the caller must not have loaded Numba."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()
