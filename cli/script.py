"""Runs a script as `python script.py` would. runpy cannot where ranks are threads of one process."""

import builtins
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_preparing = threading.Lock()
_this_thread = threading.local()


class Script:
    def __init__(self, argv: Sequence[str]) -> None:
        """Reads and compiles it, so that a mistake shows once, and before any rank starts."""
        self._argv = list(argv)
        self._source = Path(argv[0]).read_bytes()
        self._path = os.path.abspath(argv[0])
        self._compile()

    def run(self) -> None:
        """Each rank gets globals of its own, also where ranks share a process."""
        module = _this_thread.main = ModuleType("__main__")
        vars(module).update(__file__=self._path, __builtins__=builtins, __cached__=None)
        if threading.current_thread() is threading.main_thread():
            self._prepare_process(module)
        else:
            with _preparing:
                if not isinstance(sys.modules["__main__"], _MainOfEachThread):
                    self._prepare_process(_MainOfEachThread(module))
        exec(self._compile(), vars(module))

    def _compile(self) -> CodeType:
        return compile(self._source, self._path, "exec", dont_inherit=True)

    def _prepare_process(self, main: ModuleType) -> None:
        sys.argv = list(self._argv)
        sys.path.insert(0, os.path.dirname(os.path.realpath(self._path)))
        _install(main)


class _MainOfEachThread(ModuleType):
    """Stands for the calling rank's module, since pickle looks a class up in sys.modules["__main__"]."""

    def __init__(self, for_other_threads: ModuleType) -> None:
        super().__init__("__main__")
        super().__setattr__("for_other_threads", for_other_threads)
        # A DataLoader's worker belongs to one rank, and pickles its batches on a thread of its own.
        os.register_at_fork(after_in_child=lambda: _install(_module_behind(self)))

    def __getattribute__(self, name: str) -> Any:
        return getattr(_module_behind(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_module_behind(self), name, value)


def _module_behind(main: _MainOfEachThread) -> ModuleType:
    return getattr(_this_thread, "main", None) or ModuleType.__getattribute__(main, "for_other_threads")


def _install(main: ModuleType) -> None:
    # The script has the second name in the processes that it spawns, and so in what they send back.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
