"""Tells from outside whether a thread waits in one of torch.distributed's collectives."""

import json
import sys
import zlib
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d

from ..waits import GRADIENT_AVERAGING, JOB, Call, Wait, module_of, package_of, stack

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")
_WITHOUT_ROOT = ("all_gather", "all_reduce", "all_to_all", "barrier")
_FUNCTIONS = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger")
_DDP = ("torch.nn.parallel.distributed", "torch.distributed.utils")
_ASYNCHRONOUS = "an asynchronous operation's wait()"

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
    """Gloo counts sends and receives too, by which the counts of sound ranks can drift apart."""
    counts = {}
    for group in list(live_groups()):
        # It may be half made or half destroyed, or of a kind that keeps no count.
        with suppress(RuntimeError, ValueError, KeyError):
            counts[key_of(group)] = group._get_sequence_number_for_group()
    return counts


def wait_of(frame: FrameType, is_idle: bool, is_gloo: bool) -> Wait | None:
    """On Gloo a thread that waits is asleep in the call. On a GPU it spins, in whichever call comes later."""
    if module_of(frame) == _FUNCTIONS[0]:
        return _wait_in_function(frame, Call.of(frame), is_gloo)
    if (is_gloo and not is_idle) or package_of(frame) in ("instep", *sys.stdlib_module_names):
        return None

    call, here = Call.of(frame), (frame.f_code, frame.f_lasti)
    is_in_torch, pending = package_of(frame) == "torch", _pending()
    if call.method == "wait" and not is_in_torch:
        owner = call.owner and frame.f_locals.get(call.owner, frame.f_globals.get(call.owner))
        is_work = isinstance(owner, dist.Work) or any(name.startswith(_COLLECTIVES) for name in call.names)
        if is_work or owner is None or isinstance(owner, torch.Future):
            return Wait(_ASYNCHRONOUS, is_blocking=is_gloo and is_work, progress=here)
    # Without torch's record, only places that are known to wait count.
    is_in_backward = is_in_torch and frame.f_code.co_name == "_engine_run_backward"
    if (is_in_backward or module_of(frame) in _DDP) and pending != ():
        operation = GRADIENT_AVERAGING if is_in_backward else "DistributedDataParallel's broadcast"
        return Wait(operation, is_blocking=is_gloo, kind="DDP", progress=(here, pending))
    could_wait = "sleep" not in call.names and (is_in_torch or "wait" in call.names or not is_gloo)
    if pending and could_wait and (not is_gloo or _is_unfinished_on_gloo(pending)):
        return Wait("a collective", progress=(here, pending))
    return None


def _wait_in_function(frame: FrameType, call: Call, is_gloo: bool) -> Wait:
    """In one of torch.distributed's own."""
    inside = takewhile(lambda each: module_of(each) in _FUNCTIONS, stack(frame))
    *_, outermost = (each for each in inside if module_of(each) == _FUNCTIONS[0])
    name = GRADIENT_AVERAGING if _is_for_gradients(frame) else outermost.f_code.co_name
    group = frame.f_locals.get("group") or dist.group.WORLD
    is_collective = call.method == "wait" and frame.f_code.co_name.startswith(_COLLECTIVES)
    if is_collective and group in live_groups():
        kind = next((each for each in _WITHOUT_ROOT if frame.f_code.co_name.startswith(each)), None)
        return Wait(name, key_of(group), is_gloo and _is_gloo(group), kind)
    return Wait(name, progress=(frame.f_code, frame.f_lasti, frame.f_locals.get("group_name")))


def _pending() -> tuple[tuple[str, int, int], ...] | None:
    """The groups with a collective under way, by torch's flight recorder. None if that is off."""
    counts = [
        (name + key, int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
        if (dump := getattr(_distributed_c10d, name, None))
        for key, status in json.loads(dump(False))["pg_status"].items()
    ]
    return tuple((key, begun, done) for key, begun, done in counts if begun > done) if counts else None


@lru_cache(maxsize=1)
def _is_unfinished_on_gloo(pending: object) -> bool:
    """Operations that finish out of order leave their group pending. The whole record tells, but slowly."""
    recorder: Any = _distributed_c10d
    entries = json.loads(recorder._dump_fr_trace_json(True)).get("entries", [])
    return not all(entry["retired"] for entry in entries)


def _is_gloo(group: Any) -> bool:
    return "nccl" not in live_groups().get(group, ["nccl"])[0]


def _is_for_gradients(frame: FrameType) -> bool:
    return any(module_of(each).startswith("instep.distributed.backends.") for each in stack(frame))
