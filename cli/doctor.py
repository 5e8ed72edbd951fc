"""Tries each backend, and says what to install for those that do not work."""

import argparse
import math
import platform
import textwrap
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from ..common.arguments import check_number
from ..distributed import parallelize, world
from ..distributed.backends.base import Launcher
from ..distributed.launcher.job import Job
from ..distributed.launcher.registry import BACKENDS, launcher_for
from ..metrics.kernels.loading import why_no_kernels

_PACKAGES = ("instep", "torch", "pytorch-ignite", "horovod", "torch-xla")
_INDENT = " " * 18


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="try only this one, and fail if it is missing; may be repeated",
    )
    parser.add_argument(
        "--timeout", type=float, default=120, metavar="SECONDS", help="for each backend (default: 120)"
    )


def execute(options: argparse.Namespace) -> int:
    check_number("--timeout", options.timeout, minimum=0, inclusive=False)
    print(f"{_versions()}. {_kernels()}", flush=True)
    verdicts = set()
    for backend in dict.fromkeys(options.backend or BACKENDS):
        verdict, details = _examine(backend, options.timeout)
        print(f"{backend:9}{verdict:9}{textwrap.indent(details, _INDENT).strip()}", flush=True)
        verdicts.add(verdict)
    return 0 if verdicts <= ({"works"} if options.backend else {"works", "missing"}) else 1


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append(f"{package} {version(package)}")
    return ", ".join(found)


def _kernels() -> str:
    if (reason := why_no_kernels()) is not None:
        return f"Kernels are off. {reason}"
    return f"Kernels are on, with Numba {version('numba')}."


def _examine(backend: str, seconds: float) -> tuple[str, str]:
    launcher = launcher_for(backend)
    try:
        size = _size_of_trial(launcher)
        if reason := launcher.missing(size):
            return "missing", reason
        with closing(Job(backend, size)) as job:
            devices = job.run(_trial, timeout=seconds)
    except TimeoutError:
        return "FAILS", f"no answer within {seconds:g} s"
    except Exception as error:
        return "FAILS", str(error)
    return "works", f"{size} rank{'s' if size > 1 else ''} on {', '.join(dict.fromkeys(devices))}"


def _size_of_trial(launcher: Launcher) -> int:
    """One rank for each device, but two wherever two can run."""
    # Only a backend that is installed can count its devices.
    with suppress(ModuleNotFoundError):
        return max(launcher.default_nprocs(), 1 if launcher.missing(2) else 2)
    return 2


def _trial() -> str:
    """One exchange, and one training step, which uses the backend's own collectives."""
    group = world()
    if (ranks := group.all_gather(group.rank)) != list(range(group.size)):
        raise RuntimeError(f"Gathering the ranks gave {ranks}")
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model, optimizer = parallelize(layer, torch.optim.SGD(layer.parameters(), lr=1.0))
    model(torch.full((1, 1), group.rank + 1.0, device=group.device)).sum().backward()
    optimizer.step()
    mean, expected = -next(model.parameters()).item(), (group.size + 1) / 2
    if not math.isclose(mean, expected, rel_tol=0.01):
        raise RuntimeError(f"Averaging the gradients gave {mean}, and not {expected}")
    return str(group.device)
