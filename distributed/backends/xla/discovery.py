"""Finds the replica that this thread is."""

import sys
from functools import cache

from . import cpu
from .backend import XlaBackend, xla


@cache
def _backend_of(rank: int, size: int) -> XlaBackend:
    on_cpu = xla("runtime").device_type() == "CPU"
    return cpu.CpuReplicaBackend(rank, size) if on_cpu else XlaBackend(rank, size)


def current() -> XlaBackend | None:
    # ignite imports torch-xla wherever it is installed, so only a running runtime is a sign of use.
    torch_xla = sys.modules.get("torch_xla")
    if torch_xla is None or not torch_xla._XLAC._xla_runtime_is_initialized():
        return None
    if xla("runtime").is_spmd() and (hosts := xla("runtime").process_count()) > 1:
        raise RuntimeError(
            f"instep does not support XLA's SPMD mode on several hosts, and this job has {hosts}. Each would "
            "take itself for rank 0, report its own metrics and write the same checkpoints. Leave out "
            'use_spmd(), and start a rank for each device with launch(fn, backend="xla").'
        )
    # world_size() would remember 1 for good if it were asked before the replicas are set up.
    if torch_xla._XLAC._xla_get_replication_devices_count() == 0:
        return _backend_of(0, 1)
    return _backend_of(xla("runtime").global_ordinal(), xla("runtime").world_size())
