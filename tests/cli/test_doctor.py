import multiprocessing
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from instep.metrics.kernels.loading import why_no_kernels

from kernel_paths import need_numba


def test_version(instep):
    assert instep("--version") == (0, f"instep {version('instep')}\n", "")


@pytest.mark.slow
def test_a_backend_that_works(backend, instep, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, output, _ = instep("doctor", "--backend", backend, "--timeout", "300")
    assert status == 0, output
    assert f"torch {version('torch')}" in output
    assert output.splitlines()[1].split()[:2] == [backend, "works"]


def test_a_missing_backend_says_what_to_install(instep, monkeypatch):
    for module in ("horovod", "torch_xla", "torch_xla.runtime"):
        monkeypatch.setitem(sys.modules, module, None)
    status, output, _ = instep("doctor", "--backend", "horovod", "--backend", "xla")
    _, horovod, xla = output.splitlines()
    assert status == 1
    assert horovod.split()[:2] == ["horovod", "missing"] and "build_horovod.sh" in horovod
    assert xla.split()[:2] == ["xla", "missing"] and "pip install" in xla


def test_it_says_whether_kernels_are_on(instep, monkeypatch):
    def first_line():
        why_no_kernels.cache_clear()
        line = instep("doctor", "--backend", "nccl", "--timeout", "0.001")[1].splitlines()[0]
        why_no_kernels.cache_clear()
        return line

    need_numba()
    assert first_line().endswith(f"Kernels are on, with Numba {version('numba')}.")
    monkeypatch.setitem(sys.modules, "numba", None)
    assert first_line().endswith('Kernels are off. Run: pip install "instep[fast]"')


def test_a_backend_that_is_installed_but_broken(instep, monkeypatch):
    Path("horovod.py").write_text("raise ImportError('undefined symbol')")
    for module in [name for name in sys.modules if name.partition(".")[0] == "horovod"]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.syspath_prepend(Path.cwd())
    status, output, _ = instep("doctor", "--backend", "horovod")
    assert (status, output.splitlines()[1]) == (1, "horovod  FAILS    undefined symbol")


@pytest.mark.slow
def test_the_time_limit_leaves_no_process(instep):
    before = set(multiprocessing.active_children())
    status, output, _ = instep("doctor", "--backend", "gloo", "--timeout", "0.001")
    assert (status, output.splitlines()[1]) == (1, "gloo     FAILS    no answer within 0.001 s")
    assert set(multiprocessing.active_children()) <= before
