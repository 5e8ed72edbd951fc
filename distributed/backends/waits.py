"""What a backend can tell of a thread from its stack: the collective that it waits in, if any."""

import dis
from collections.abc import Iterator
from itertools import takewhile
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
        kind: Operations of different kinds never pair. None for one that ranks may leave at different
            times, as they may a broadcast.
        progress: Anything that changes if the thread moves, where the backend's counts would not show it.
        report_within: The seconds after which it is too late to report it.
    """

    operation: str
    group: str | None = None
    is_blocking: bool = False
    kind: str | None = None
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


class Call(NamedTuple):
    """The call into C that a frame is in, which has no frame of its own.

    Attributes:
        names: All that its statement has loaded so far, arguments included.
        method: Its name, if it is a method that is given no arguments.
        owner: The variable whose method that is, if it is one's.
    """

    names: list[str]
    method: str | None = None
    owner: str | None = None

    @staticmethod
    def of(frame: FrameType) -> "Call":
        statement: list[dis.Instruction] = []
        for each in takewhile(lambda each: each.offset <= frame.f_lasti, dis.get_instructions(frame.f_code)):
            statement = [] if each.opname.startswith(("STORE_", "POP_")) else [*statement, each]
        names = [str(each.argval) for each in statement if each.opname.startswith("LOAD_")]
        # Python 3.11 makes a call in two instructions, and may be in either.
        steps = [each for each in statement[:-1] if each.opname not in ("PRECALL", "PUSH_NULL")]
        if len(steps) < 2 or "CALL" not in statement[-1].opname or statement[-1].arg != 0:
            return Call(names)
        if steps[-1].opname not in ("LOAD_METHOD", "LOAD_ATTR"):
            return Call(names)
        is_variable = steps[-2].opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"))
        return Call(names, steps[-1].argval, str(steps[-2].argval) if is_variable else None)
