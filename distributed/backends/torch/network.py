"""Which address Gloo listens on, and the room for its sockets.

Left alone, Gloo takes the address of the host's name, which Debian and Ubuntu map to loopback.
"""

import ipaddress
import os
import socket
import struct
import sys
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from ..board import TransportError
from .store import look_up

if sys.platform == "linux":
    import fcntl
    import resource

ADVICE = "Set GLOO_SOCKET_IFNAME on every host to an interface on which the hosts reach each other."
ROUTE_KEY = "address of the store"

_SIOCGIFADDR = 0x8915


def connect_to_store(store: Any) -> socket.socket | None:
    """A plain connection, if the store is a server."""
    store = _innermost(store)
    return socket.create_connection((store.host, store.port)) if isinstance(store, dist.TCPStore) else None


def is_hosted_here(store: Any) -> bool:
    """Only a TCPStore's text tells."""
    return "server=TCPServer" in repr(_innermost(store))


def _innermost(store: Any) -> Any:
    return _innermost(store.underlying_store) if isinstance(store, dist.PrefixStore) else store


def is_store_of_torchrun(port: int) -> bool:
    """That one is there before the ranks start, and outlives them."""
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return is_shared and os.environ.get("MASTER_PORT") == str(port)


class Route:
    """The address from which this rank reaches the store, and so likely the other ranks."""

    def __init__(self, connection: socket.socket | None, meeting_store: Any) -> None:
        """Comes before this rank signs in at the meeting, and `address` after all have."""
        self._store = meeting_store
        self._own = connection and connection.getsockname()[0]
        if connection is not None and not is_loopback(self._own):
            meeting_store.set(ROUTE_KEY, connection.getpeername()[0])

    @property
    def address(self) -> str | None:
        if self._own is None or not is_loopback(self._own):
            return self._own
        # This is the store's own host, and only the others know its address.
        return look_up(self._store, ROUTE_KEY) or self._own


def devices_of(*groups: Any) -> list[Any]:
    """Those of the first that has a Gloo backend. They are known to connect."""
    for group in groups:
        with suppress(RuntimeError):
            if isinstance(backend := group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo):
                return list(backend.options._devices)  # type: ignore[attr-defined]
    return []


def choose_devices(address: str | None) -> list[Any]:
    gloo: Any = dist.ProcessGroupGloo
    if names := os.environ.get("GLOO_SOCKET_IFNAME") or _interface_of_nccl(address):
        return [gloo.create_device(interface=name) for name in names.split(",")]
    if address is not None:
        # Behind address translation, it is not this host's own.
        with suppress(RuntimeError):
            return [gloo.create_device(hostname=address)]
    return [gloo.create_default_device()]


def steer_gloo_off_loopback(address: str | None) -> None:
    """For the user's own groups, where the job spans hosts and Gloo's choice cannot work."""
    if address is None or is_loopback(address) or os.environ.get("GLOO_SOCKET_IFNAME"):
        return
    with suppress(OSError):
        if not is_loopback(str(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])):
            return
    if names := [name for name, own in _interfaces().items() if own == address]:
        os.environ["GLOO_SOCKET_IFNAME"] = names[0]


def make_room_for_sockets(count: int) -> None:
    """Gloo opens one to every peer, and 1,024 open files is a usual limit."""
    if sys.platform != "linux":
        return
    needed = len(os.listdir("/dev/fd")) + count
    soft, hard = (2**31 if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    if needed > hard:
        raise TransportError(
            f"this rank needs {needed} open files, and may have {hard}. Raise the hard limit: ulimit -Hn"
        )
    # The user's own files keep the room that they had.
    if 2 * needed > soft:
        limits = min(max(soft + count, needed), hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def is_loopback(address: Any) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _interface_of_nccl(address: str | None) -> str | None:
    """NCCL's variable lists prefixes. "=" makes them whole names, and "^" lists those to avoid."""
    if not (text := os.environ.get("NCCL_SOCKET_IFNAME")):
        return None
    avoids, is_exact = text.startswith("^"), text.lstrip("^").startswith("=")
    listed = tuple(text.lstrip("^=").split(","))
    allowed = {
        name: own
        for name, own in _interfaces().items()
        if (name in listed if is_exact else name.startswith(listed)) != avoids
    }
    return min(allowed, key=lambda name: (allowed[name] != address, is_loopback(allowed[name])), default=None)


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each that has one."""
    found: dict[str, str] = {}
    if sys.platform != "linux":
        return found
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found
