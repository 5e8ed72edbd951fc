"""The launchers by name."""

from collections.abc import Callable
from functools import partial

from ...common.arguments import check_choice
from ..backends.base import Launcher
from ..backends.horovod import HorovodLauncher
from ..backends.threads import ThreadsLauncher
from ..backends.torch import TorchLauncher
from ..backends.xla import XlaLauncher

_LAUNCHERS: dict[str, Callable[[], Launcher]] = {
    "gloo": partial(TorchLauncher, "gloo"),
    "nccl": partial(TorchLauncher, "nccl"),
    "horovod": HorovodLauncher,
    "xla": XlaLauncher,
    "threads": ThreadsLauncher,
}
BACKENDS = tuple(_LAUNCHERS)


def launcher_for(backend: str) -> Launcher:
    check_choice("backend", backend, BACKENDS)
    return _LAUNCHERS[backend]()
