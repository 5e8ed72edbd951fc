"""Tells from outside whether a thread waits in one of torch.distributed's collectives."""

import json
import sys
import zlib
from contextlib import suppress
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch._C import _distributed_c10d

from ..waits import GRADIENT_AVERAGING, JOB, Wait, module_of, names_before_call, package_of, stack

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_FUNCTIONS = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")

_keys: "WeakKeyDictionary[Any, str]" = WeakKeyDictionary()


def live_groups() -> dict[Any, Any]:
    return dist.distributed_c10d._world.pg_map


def key_of(group: Any) -> str:
    """The same on all its ranks."""
    if group is dist.group.WORLD:
        return JOB
    if group not in _keys:
        ranks = str(dist.get_process_group_ranks(group)).encode()
        _keys[group] = f"{group.group_name[:8]}.{zlib.crc32(ranks):x}"
    return _keys[group]


def collectives_started() -> dict[str, int]:
    counts = {}
    for group in list(live_groups()):
        # It may be half made or half destroyed, or of a kind that keeps no count.
        with suppress(RuntimeError, ValueError, KeyError):
            counts[key_of(group)] = group._get_sequence_number_for_group()
    return counts


def wait_of(frame: FrameType, cpu_time: float, is_gloo: bool) -> Wait | None:
    """On Gloo a thread that waits is asleep in the call. On a GPU it spins, in whichever call comes later."""
    names, pending = names_before_call(frame), _pending()
    moves = frame.f_code, frame.f_lasti, cpu_time if is_gloo else pending
    calls_wait = names[-1:] == ["wait"]

    if module_of(frame) in _FUNCTIONS:
        outermost = list(takewhile(lambda each: module_of(each) in _FUNCTIONS, stack(frame)))
        name = next(each for each in reversed(outermost) if module_of(each) == _FUNCTIONS[0]).f_code.co_name
        if _is_for_gradients(frame):
            name = GRADIENT_AVERAGING
        group = frame.f_locals.get("group") or dist.group.WORLD
        if calls_wait and frame.f_code.co_name.startswith(_COLLECTIVES) and group in live_groups():
            return Wait(name, key_of(group), is_blocking=is_gloo and _is_gloo(group))
        if calls_wait or name == "monitored_barrier":
            return Wait(name, progress=moves)
        # Making a group, it may poll the store.
        return Wait(name, progress=(frame.f_code, frame.f_lasti, frame.f_locals.get("group_name")))

    is_in_torch = package_of(frame) == "torch"
    is_users = package_of(frame) not in ("torch", "instep", *sys.stdlib_module_names)
    if "wait" in names and "os" not in names and is_users:
        return Wait("an asynchronous operation's wait()", is_blocking=is_gloo and calls_wait, progress=moves)
    # Without torch's record, only places that are known to wait count.
    is_in_backward = is_in_torch and frame.f_code.co_name == "_engine_run_backward"
    if (is_in_backward or module_of(frame) in _DDP) and pending != []:
        operation = GRADIENT_AVERAGING if is_in_backward else "DistributedDataParallel's broadcast"
        return Wait(operation, is_blocking=is_gloo, progress=moves)
    if pending and (is_in_torch or not (is_gloo or "sleep" in names or _is_standard(frame))):
        return Wait("a collective", progress=moves)
    return None


def _pending() -> list[tuple[str, str]] | None:
    """The groups with a collective under way, by torch's flight recorder. None if that is off."""
    statuses = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        if dump := getattr(_distributed_c10d, name, None):
            statuses |= {name + key: each for key, each in json.loads(dump(False))["pg_status"].items()}
    counts = {
        key: (each["last_enqueued_collective"], each["last_completed_collective"])
        for key, each in statuses.items()
    }
    return (
        [(key, done) for key, (begun, done) in counts.items() if int(begun) > int(done)] if counts else None
    )


def _is_gloo(group: Any) -> bool:
    return "nccl" not in live_groups().get(group, ["nccl"])[0]


def _is_standard(frame: FrameType) -> bool:
    return package_of(frame) in sys.stdlib_module_names


def _is_for_gradients(frame: FrameType) -> bool:
    return any(module_of(each).startswith("instep.distributed.backends.") for each in stack(frame))
