"""Notices a model that an evaluator's step uses, where the search of `models.py` has found none."""

import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from ...distributed.backends.torch.sharded_modules import needs_all_its_ranks
from ...distributed.models.replicas import buffer_outlines, has_drifted

Outlines = dict[tuple[str, str], tuple[str, str]]


@contextmanager
def watching_first_step(evaluator: Engine, outlines: Outlines) -> Iterator[None]:
    """Fills in the buffers of the modules that it calls. A hook on all modules is too costly for more."""
    thread, seen = threading.get_ident(), set()

    def note(module: Module, inputs: Any) -> None:
        if threading.get_ident() == thread and id(module) not in seen:
            outlines.update(buffer_outlines({f"{type(module).__name__} {len(seen)}": module}))
            seen.update(map(id, module.modules()))
            if needs_all_its_ranks(module):
                warnings.warn(
                    f"The evaluator's step calls a sharded {type(module).__name__}, whose ranks hang "
                    "unless they have equally many batches. Pass that model as model= to evaluate or "
                    "Validation.",
                    stacklevel=1,
                )

    with (
        register_module_forward_pre_hook(note) as hook,
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: hook.remove()),
    ):
        yield


def warn_of_hidden_drift(by_rank: Sequence[Mapping[tuple[str, str], tuple[str, str]]]) -> None:
    """A rank with no batch has called nothing."""
    callers = [each for each in by_rank if each]
    for model, buffer in callers[0] if callers else ():
        if has_drifted([each.get((model, buffer)) for each in callers]):
            warnings.warn(
                f"The evaluator's step calls a {model.split()[0]} whose buffer {buffer} differs between "
                "ranks, so the result depends on which rank gets which sample. Pass that model as model= to "
                "evaluate or Validation.",
                stacklevel=1,
            )
            return
