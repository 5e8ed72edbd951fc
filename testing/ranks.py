"""The workers behind the ``ranks`` fixture."""

import multiprocessing
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle
import pytest

from ..distributed.launcher.job import Job
from ..distributed.launcher.pickling import dump
from ..distributed.launcher.registry import launcher_for
from .observed import run_observed

T = TypeVar("T")

_STACK_SECONDS = 1.0
# torch imports the last of them when it builds its first optimizer.
_SLOW_IMPORTS = ["instep.testing.ranks", "instep.handlers", "instep.metrics", "torch._dynamo"]


class Pool:
    """Keeps a job alive for each row of the matrix, and replaces it after a fault."""

    def __init__(self) -> None:
        self._jobs: dict[tuple[str, int], Job] = {}
        # Tests never look for a TPU unless the user asks for one.
        os.environ.setdefault("PJRT_DEVICE", "CPU")
        # Workers are forks of one process that has done the slow imports, so new ones cost little.
        multiprocessing.set_forkserver_preload(_SLOW_IMPORTS)

    def missing(self, backend: str, size: int) -> str | None:
        return launcher_for(backend).missing(size)

    def run(self, backend: str, size: int, call: Callable[[], T], timeout: float) -> list[T]:
        row = (backend, size)
        if row not in self._jobs:
            self._jobs[row] = Job(backend, size, start_method="forkserver")
        try:
            return self._jobs[row].run(call, timeout)
        finally:
            if not self._jobs[row].is_reusable:
                self._jobs.pop(row).kill()

    def close(self) -> None:
        while self._jobs:
            self._jobs.popitem()[1].kill()


class Ranks:
    """What the ``ranks`` fixture gives a test: running ranks of one backend, at one world size.

    The workers stay alive between tests, and are replaced after a failure.

    Attributes:
        backend: The backend's name, as `launch` takes it.
        size: The number of ranks.
        warnings: For each rank, the text of every warning in the last `run`.
    """

    def __init__(self, backend: str, size: int, pool: Pool, timeout: float, module: ModuleType) -> None:
        self.backend, self.size = backend, size
        self.warnings: list[list[str]] = []
        self._pool, self._timeout, self._module = pool, timeout, module

    def run(self, fn: Callable[..., T], *args: Any) -> list[T]:
        """Runs ``fn(*args)`` on every rank, and returns the results by rank. ``fn`` may be a closure.

        The ranks see the test's environment variables and working folder. Their warnings are issued again
        in the test, so ``pytest.warns`` works. If a rank raises, so does this, as `launch` does. If the
        ranks do not finish within ``--ranks-timeout``, the test fails with the stack of every rank.
        """
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory(prefix="instep-stacks-") as stacks:
            call = partial(run_observed, self._pickle(partial(fn, *args)), Path(stacks), self._timeout)
            try:
                observed = self._pool.run(self.backend, self.size, call, self._timeout + _STACK_SECONDS)
            except TimeoutError:
                raise pytest.fail.Exception(self._stuck_report(Path(stacks)), pytrace=False) from None
        self.warnings = [[text for _, text in caught] for _, caught in observed]
        for category, text in dict.fromkeys(each for _, caught in observed for each in caught):
            warnings.warn(text, category, stacklevel=2)
        return [result for result, _ in observed]

    def _pickle(self, call: Callable[[], Any]) -> bytes:
        """A worker may be unable to import the test's module, so that module's code travels along."""
        if sys.modules.get(self._module.__name__) is self._module:
            cloudpickle.register_pickle_by_value(self._module)
        return dump(call)

    def _stuck_report(self, stacks: Path) -> str:
        report = f"The ranks did not finish in {self._timeout:g} s. --ranks-timeout sets this limit."
        for rank in range(self.size):
            file = stacks / str(rank)
            report += f"\n\nRank {rank}:\n{file.read_text() if file.exists() else '  did not answer'}"
        return report
