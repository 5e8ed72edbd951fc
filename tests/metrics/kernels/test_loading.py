"""When Numba is loaded, and what becomes of its cache. Each case needs a new process."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

from instep.metrics.kernels.loading import kernel

from kernel_paths import need_numba, with_kernels

PRELUDE = """
import sys, torch
from instep.metrics import *

def large(make, dtype=torch.float32):
    metric = make()
    metric.update((torch.zeros(2, 40_000, dtype=dtype), torch.full((2, 40_000), 3, dtype=dtype)))
    return metric.compute()
"""


def start(code, **variables):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def output_of(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out.split(), errors


@pytest.mark.slow
def test_only_a_large_update_loads_numba():
    need_numba()
    code = """
        scores, labels = torch.rand(64, 10), torch.randint(10, (64,))
        targets = {TopKCategoricalAccuracy(): labels, MeanSquaredError(): scores, Entropy(): None}
        for metric, y in targets.items():
            for _ in range(600):
                metric.update((scores, y))
            metric.compute()
        print("numba" in sys.modules, large(MeanSquaredError), "numba" in sys.modules)
    """
    assert output_of(start(code))[0] == ["False", "360000.0", "True"]


@pytest.mark.slow
def test_a_numba_that_does_not_load_is_told_of_once(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs an older NumPy')")
    out, errors = output_of(
        start("print(large(MeanSquaredError), large(MeanAbsoluteError))", PYTHONPATH=tmp_path)
    )
    assert out == ["360000.0", "120000.0"]
    assert errors.count("Numba does not load, so large inputs take longer: Numba needs an older NumPy") == 1


@pytest.mark.slow
def test_ranks_that_start_at_once_on_an_empty_cache_fill_it_for_the_next(tmp_path):
    need_numba()
    calls = ["large(MeanSquaredError)", "large(MeanAbsoluteError)", "large(MeanSquaredError, torch.bfloat16)"]
    right = ["360000.0", "120000.0", "360000.0"]
    ranks = [start(f"print({call})", NUMBA_CACHE_DIR=tmp_path) for call in calls]
    assert [output_of(rank)[0][0] for rank in ranks] == right

    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}

    cached = files()
    # Variants that shared an index could take each other's place in it.
    assert len([path for path in cached if path.suffix == ".nbi"]) == len(cached) / 2 > 3
    assert output_of(start(f"print({', '.join(calls)})", NUMBA_CACHE_DIR=tmp_path))[0] == right
    assert files() == cached


def test_kernels_need_no_cache(monkeypatch):
    @kernel
    def doubled(number):
        return 2 * number

    def refuse(*_):
        raise OSError("Read-only file system")

    with with_kernels():
        monkeypatch.setattr("tempfile.TemporaryFile", refuse)
        monkeypatch.setattr("os.makedirs", lambda *_, **__: refuse())
        assert doubled(21) == 42


def test_other_threads_run_beside_a_kernel():
    @kernel
    def sees_an_answer(mail, other):
        mail[0] = 1
        for _ in range(10**10):
            # The two may be one array, so this is read afresh each time.
            other[2] += mail[1] + 1
            if mail[1]:
                return True
        return False

    def answer():
        while not mail[0]:
            pass
        mail[1] = 1

    mail = np.zeros(3, np.int64)
    with with_kernels():
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        assert sees_an_answer(mail, mail)
