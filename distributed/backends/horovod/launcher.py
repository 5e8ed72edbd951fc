"""Starts the ranks of a job on Horovod, and joins one."""

import importlib.util
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from ....common.optional import require
from ..base import Launcher, loopback_interface
from ..devices import default_device
from ..joining import Holdup, wait_to_join
from .runtime import INSTALL, hvd

_HOLDUP = Holdup(
    "Horovod does not say which ranks are missing. HOROVOD_GLOO_TIMEOUT_SECONDS limits its wait."
)


class HorovodLauncher(Launcher):
    def missing(self, nprocs: int) -> str | None:
        return None if importlib.util.find_spec("horovod") else f"Horovod is not installed. Run: {INSTALL}"

    def default_nprocs(self) -> int:
        return max(torch.cuda.device_count(), 1)

    @contextmanager
    def environments(self, nprocs: int) -> Iterator[list[Mapping[str, str]]]:
        """What horovodrun gives its workers, but with a server that listens on loopback alone."""
        rendezvous = require("horovod.runner.http.http_server", feature="launch", install=INSTALL)
        with rendezvous.RendezvousHTTPServer(("127.0.0.1", 0), rendezvous.RendezvousHandler, 0) as server:
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
            common = {
                "CONTROLLER": "gloo",
                "CPU_OPERATIONS": "gloo",
                "GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
                "GLOO_RENDEZVOUS_PORT": server.server_address[1],
                "GLOO_IFACE": loopback_interface(),
                "HOSTNAME": "127.0.0.1",
                "SIZE": nprocs,
                "LOCAL_SIZE": nprocs,
                "CROSS_RANK": 0,
                "CROSS_SIZE": 1,
            }
            settings = [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(nprocs)]
            try:
                yield [{f"HOROVOD_{key}": str(value) for key, value in own.items()} for own in settings]
            finally:
                server.shutdown()

    def join(self) -> None:
        rank = os.environ.get("HOROVOD_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", "?")
        wait_to_join(rank, hvd().init, lambda: _HOLDUP, math.inf)
        if torch.cuda.is_available():
            torch.cuda.set_device(default_device(hvd().local_rank()))

    def leave(self) -> None:
        hvd().shutdown()
