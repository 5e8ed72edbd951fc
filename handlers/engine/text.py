"""Numbers and users' text, as they are shown on a line of their own."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any

import torch


def printable(text: object) -> str:
    """With escapes for line breaks and for whatever else a terminal would act on."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def label(keys: Iterable[object], longest: int) -> str:
    """Cut in the middle, since long keys tend to differ at one end."""
    text = "/".join(printable(key) or "''" for key in keys)
    if len(text) <= longest:
        return text
    start = (longest - 3) // 2
    return f"{text[:start]}...{text[start + 3 - longest :]}"


def rounded(number: Any) -> str:
    """To four significant digits, or to a whole number where that is as short."""
    number = number.item() if isinstance(number, torch.Tensor) else number
    if isinstance(number, Integral):
        return str(number)
    number = float(number)
    return f"{number:.0f}" if 999.95 <= abs(number) < 1e9 else f"{number:#.4g}"


def above_progress_bars(stream: Any) -> AbstractContextManager[Any]:
    """Clears the bars that share the stream's terminal, and draws them again below what was written."""
    if (tqdm := sys.modules.get("tqdm")) is None:
        return nullcontext()
    # Its lock is a semaphore of the system, which a job without a bar should not make and then leak.
    return tqdm.tqdm.external_write_mode(stream, nolock=True)
