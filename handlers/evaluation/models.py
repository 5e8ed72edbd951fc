"""An evaluator's models: those that are given, those that its step refers to, and those it calls."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook

from ...common.nested import leaves, spell
from ...distributed.backends.torch.sharded_modules import needs_all_its_ranks
from ...distributed.models.replicas import buffer_outlines, has_drifted
from ..engine import internals
from ..engine.references import reachable

Models = Module | Iterable[Module] | Mapping[Any, Module] | None
Outlines = dict[tuple[str, str], tuple[str, str]]


def named_models(model: Any) -> dict[str, Module]:
    if isinstance(model, Iterable) and not isinstance(model, Module | Mapping | str):
        model = list(model)
    named = {f"model={spell(keys)}": each for keys, each in leaves(model) if each is not None}
    for each in named.values():
        if not isinstance(each, Module):
            raise TypeError(f"model must be a torch.nn.Module, or a list or dict of them, got {each!r}")
    return named


def models_behind(evaluator: Engine) -> dict[str, Module]:
    """By how the step spells them, such as ``nets['generator']``, which is the same on all ranks."""
    roots = [("the step", internals.step_of(evaluator)), ("engine", evaluator)]
    return dict(reachable(roots, Module))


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


def warn_of_hidden_drift(by_rank: Sequence[Outlines]) -> None:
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
