"""What a backend can tell of a thread from its stack: the collective that it waits in, if any."""

import dis
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

JOB = "job"
"""The key of the group of all ranks."""

GRADIENT_AVERAGING = "gradient averaging"


class Wait(NamedTuple):
    """A thread's wait in a collective. It lasts for as long as the backend gives an equal one.

    Attributes:
        operation: As the user knows it.
        group: The key of the group, if that is known.
        is_blocking: The thread cannot go on until the group's other ranks have started the operation too.
        progress: Anything that changes if the thread moves, where the backend's counts would not show it.
        report_within: The seconds after which it is too late to report it.
    """

    operation: str
    group: str | None = None
    is_blocking: bool = False
    progress: object = None
    report_within: float = float("inf")


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def package_of(frame: FrameType) -> str:
    return module_of(frame).partition(".")[0]


def names_before_call(frame: FrameType) -> list[str]:
    """A call into C has no frame. These are what its line has loaded for it: ["work", "wait"]."""
    names: list[str] = []
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset > frame.f_lasti:
            break
        if instruction.opname.startswith(("STORE_", "POP_")):
            names = []
        elif instruction.opname.startswith("LOAD_"):
            names.append(str(instruction.argval))
    return names
