"""Takes a call from the parent to the ranks that it started."""

import io
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """Notes which of the script's own classes and functions it copies."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_script: dict[str, Any] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the file's name, which tracebacks and the watchdog's reports need.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, type | FunctionType) and vars(sys.modules["__main__"]).get(obj.__name__) is obj:
            self.from_script[obj.__name__] = obj
        return super().reducer_override(obj)


def dump(value: object) -> bytes:
    """For `pickle.loads`."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def dump_call(call: Callable[[], Any]) -> bytes:
    """cloudpickle takes closures. Plain pickle takes a function whose globals cannot be copied."""
    try:
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(call)
        pickler.dump(dict(pickler.from_script))
        return file.getvalue()
    except Exception as error:
        with suppress(Exception):
            return pickle.dumps(call) + pickle.dumps({})
        raise TypeError(
            f"The function and its arguments must be picklable to reach the ranks: {error}"
        ) from error


def load_call(data: bytes) -> Callable[[], Any]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    call = unpickler.load()
    # torch.save and DataLoader pickle a class by name, so the name must lead to the copy that is in use.
    vars(sys.modules["__main__"]).update(unpickler.load())
    return call
