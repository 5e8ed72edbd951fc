"""The environment variables that say how long ranks wait. They are read at each use."""

import os
from contextlib import suppress

_WARNING_SECONDS = 30.0


def deadline_seconds() -> float:
    text = os.environ.get("INSTEP_TIMEOUT") or "1800"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"INSTEP_TIMEOUT must be a positive number of seconds, got {text!r}")


def warning_seconds() -> float:
    return min(_WARNING_SECONDS, deadline_seconds() / 2)


def watchdog_mode() -> str:
    text = os.environ.get("INSTEP_WATCHDOG") or "on"
    if text not in ("on", "end", "off"):
        raise ValueError(f"INSTEP_WATCHDOG must be 'on', 'end' or 'off', got {text!r}")
    return text
