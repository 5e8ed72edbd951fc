from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from instep.metrics.one_thread import one_thread

from catalogue import seeded
from helpers import on_thread_counts

MATRIX = torch.randn(300, 300, generator=seeded(0), dtype=torch.float64)


def rounded_by_threads():
    return torch.linalg.eigvalsh(MATRIX).tolist(), MATRIX.sum().item()


def in_a_new_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def test_it_gives_the_bits_of_one_thread_also_as_a_threads_first_call():
    (expected,) = on_thread_counts(rounded_by_threads, [1])
    work = one_thread()(rounded_by_threads)
    assert on_thread_counts(lambda: (work(), in_a_new_thread(work))) == [(expected, expected)] * 3


def test_other_threads_see_nothing_of_it():
    def counts():
        with ThreadPoolExecutor(1) as running:
            running.submit(torch.get_num_threads).result()
            with one_thread():
                others = (
                    running.submit(torch.get_num_threads).result(),
                    in_a_new_thread(torch.get_num_threads),
                )
                return torch.get_num_threads(), *others

    assert on_thread_counts(counts, [3]) == [(1, 3, 3)]


def test_an_error_puts_the_counts_back():
    def fail():
        before = torch.__config__.parallel_info()
        with pytest.raises(ZeroDivisionError), one_thread():
            raise ZeroDivisionError
        return torch.__config__.parallel_info() == before

    assert on_thread_counts(fail, [2]) == [True]
