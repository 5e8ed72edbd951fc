"""This process's peak RSS. It needs Linux and glibc."""

import ctypes
import re
from pathlib import Path


def peak_mib():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


class PeakMemory:
    """The rise of the peak from now on."""

    def __init__(self):
        # Memory that malloc holds in reserve would hide a rise.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._start = peak_mib()

    def rise_mib(self):
        return peak_mib() - self._start
