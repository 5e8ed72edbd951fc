"""What a thread's stack says to its user: the iteration, and the line of their own code."""

import os
import sys
import threading
from itertools import takewhile
from types import FrameType

from ...backends.waits import module_of, package_of, stack

_FRAMEWORKS = frozenset({"instep", "torch", "ignite", "horovod", "torch_xla", *sys.stdlib_module_names})
# Their threads start no collectives.
_BYSTANDERS = _FRAMEWORKS | {"tqdm", "tensorboard", "tensorboardX", "wandb", "mlflow"}


def iterations(frame: FrameType | None) -> list[int]:
    """Of each Engine that is running, outermost first."""
    runs = (each for each in stack(frame) if each.f_code.co_name == "run")
    engines = [each.f_locals["self"] for each in runs if module_of(each) == "ignite.engine.engine"]
    return [engine.state.iteration for engine in reversed(engines)]


def place(frame: FrameType | None) -> str:
    """The innermost line that is the user's, or else that is not a framework's."""
    # What lies beyond only started the process.
    own = takewhile(lambda each: module_of(each) != "multiprocessing.process", stack(frame))
    outside = [each for each in own if package_of(each) not in _FRAMEWORKS]
    found = next(filter(_is_users, outside), outside[0] if outside else None)
    if found is None:
        return ""
    return f"{os.path.basename(found.f_code.co_filename)}:{found.f_lineno} in {found.f_code.co_name}"


def waits_for_loader_workers(frame: FrameType | None) -> bool:
    inside = (each for each in stack(frame) if module_of(each) == "torch.utils.data.dataloader")
    return any(each.f_code.co_name == "_try_get_data" for each in inside)


def is_working(frame: FrameType | None) -> bool:
    """Whether it is in more than a framework's own machinery, as an idle thread of a pool is not."""
    return any(package_of(each) not in _BYSTANDERS for each in stack(frame))


def could_act(thread: threading.Thread, frame: FrameType | None) -> bool:
    """Whether that thread may be the user's, and so may yet start a collective."""
    if frame is None or module_of(frame) == "concurrent.futures.thread":
        return False
    return is_working(frame) or not thread.daemon


def _is_users(frame: FrameType) -> bool:
    return not {"site-packages", "dist-packages"} & set(frame.f_code.co_filename.split(os.sep))
