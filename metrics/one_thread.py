"""Keeps torch's work on the calling thread. Its matrix products, sums and LAPACK round by the thread count.

``torch.set_num_threads`` leaves running threads alone, but also sets the count with which new ones start,
and they keep it. So this calls OpenMP and MKL themselves, whose settings hold for the calling thread alone.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def one_thread() -> Iterator[None]:
    # A thread takes up torch's count at its first call, which would undo a change made before that.
    threads = torch.get_num_threads()
    set_threads, set_mkl_threads = _setters()
    set_threads(1)
    mkl_threads = set_mkl_threads(1)
    try:
        yield
    finally:
        set_threads(threads)
        set_mkl_threads(mkl_threads)


@cache
def _setters() -> tuple[Callable[[int], object], Callable[[int], int]]:
    """From the libraries that torch has loaded. MKL's returns the count that it replaces."""
    libraries = ctypes.CDLL(torch._C.__file__)
    set_mkl_threads = getattr(libraries, "MKL_Set_Num_Threads_Local", None)
    if hasattr(libraries, "omp_set_num_threads") and (
        set_mkl_threads or not torch.backends.mkl.is_available()
    ):
        return libraries.omp_set_num_threads, set_mkl_threads or int
    # A build that hides them, as on Windows, leaves only torch's own way.
    return torch.set_num_threads, int
