"""Tells from outside whether a replica waits in a collective of the user's.

XLA keeps no count of them, and a thread waits not in the call but where it next needs a result.
"""

import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType

from ..waits import Call, Wait, module_of, package_of

_FETCHING_METHODS = ("cpu", "item", "numpy", "tolist")
_FETCHING_FUNCTIONS = ("bool", "float", "int")


def wait_of(frame: FrameType, is_idle: bool) -> Wait | None:
    call = Call.of(frame)
    is_inside = package_of(frame) == "torch_xla" or module_of(frame).startswith("torch._tensor")
    converts = len(call.names) == 2 and call.names[0] in _FETCHING_FUNCTIONS
    if is_idle and (is_inside or converts or call.method in _FETCHING_METHODS) and not _is_computing():
        return Wait("an XLA graph, likely in a collective", progress=(frame.f_code, frame.f_lasti))
    return None


def _is_computing() -> bool:
    """Whether some thread that is not Python's runs. Those of a collective that waits are asleep."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):
            if task.name not in pythons and (task / "stat").read_text().rpartition(") ")[2].startswith("R"):
                return True
    return False
