"""Where each thread is."""

import gc
import sys
from types import FrameType

# In these, a collection inside the call can deadlock the interpreter (CPython issue 106883).
_MUST_PAUSE_GC = (3, 11) <= sys.version_info < (3, 11, 9)


def current_frames() -> dict[int, FrameType]:
    """By thread."""
    if not (_MUST_PAUSE_GC and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()
