"""`horovod_env`: from the choices to the variables, with a warning for each that would do nothing."""

import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .choices import Choices, of_config, of_overrides
from .reading import read
from .table import CONTROLLER

Config = str | os.PathLike[str] | Mapping[str, Any] | None

_STALL_WARNING, _STALL_SHUTDOWN = "HOROVOD_STALL_CHECK_TIME_SECONDS", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"
_DEFAULT_STALL_WARNING = "60"


def horovod_env(config: Config, **overrides: object) -> dict[str, str]:
    """Checks Horovod's config file, and returns the environment variables that it sets, as a new dict.

    Apply the result with ``os.environ.update`` before ``hvd.init()``, or pass the config to `launch`
    instead. This function neither reads nor changes ``os.environ``. It warns of a setting that would have
    no effect. Reading a file needs PyYAML, but not Horovod.

    Example:
        >>> horovod_env({"params": {"fusion_threshold_mb": 32, "cycle_time_ms": 5}}, cycle_time_ms=2.5)
        {'HOROVOD_FUSION_THRESHOLD': '33554432', 'HOROVOD_CYCLE_TIME': '2.5'}

    Args:
        config: The path of a file for ``horovodrun --config-file``, a mapping of the same shape, or None.
        **overrides: horovodrun's flags, with underscores in place of dashes. They override the config.
            A switch takes a boolean, so ``stall_check=False`` and ``no_stall_check=True`` mean the same.
            None counts as not given, and ``timeline_filename=""`` turns off the config's timeline.

    Raises:
        ValueError: A key or a value is wrong. The message gives the file, the line, the key and the value.
        TypeError: An override is not one of horovodrun's flags.
    """
    return _variables(of_config(read(config)) | of_overrides(overrides))


def launch_env(config: Config) -> dict[str, str]:
    """`horovod_env` for the ranks that `launch` starts, which always have the Gloo controller."""
    choices = of_overrides({"gloo": True}) | of_config(read(config))
    if choices[CONTROLLER].text != "gloo":
        raise ValueError(
            f"{choices[CONTROLLER].source} is mpi, but launch starts Horovod with the Gloo controller. "
            "Change it to gloo, or start the script with horovodrun."
        )
    return _variables(choices)


def _variables(choices: Choices) -> dict[str, str]:
    variables = {variable: choice.text for variable, choice in choices.items()}
    orphans = dict(_orphans(variables))
    for variable, reason in (dict(_ignored_by_horovod(variables)) | orphans).items():
        if variable in choices:
            warnings.warn(f"{choices[variable].source} has no effect: {reason}", stacklevel=3)
    for variable in (CONTROLLER, *orphans):
        variables.pop(variable, None)
    # As in horovodrun, these two are either on or absent.
    for variable, off in (("HOROVOD_TIMELINE", ""), ("NCCL_IB_DISABLE", "0")):
        if variables.get(variable) == off:
            del variables[variable]
    return variables


def _orphans(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Options of a feature that is off. horovodrun leaves them out."""
    if variables.get("HOROVOD_AUTOTUNE") != "1":
        for variable in variables:
            if variable.startswith("HOROVOD_AUTOTUNE_"):
                yield variable, "autotune.enabled is not true"
    if not variables.get("HOROVOD_TIMELINE"):
        yield "HOROVOD_TIMELINE_MARK_CYCLES", "there is no timeline.filename"


def _ignored_by_horovod(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Where a variable comes twice, the later reason is the one given."""
    warning = int(variables.get(_STALL_WARNING, _DEFAULT_STALL_WARNING))
    if 0 < int(variables.get(_STALL_SHUTDOWN, 0)) < warning:
        yield _STALL_SHUTDOWN, f"it is below the warning time of {warning} s"
    for variable in (_STALL_WARNING, _STALL_SHUTDOWN):
        if variables.get("HOROVOD_STALL_CHECK_DISABLE") == "1":
            yield variable, "the stall check is off"
        elif variables.get(CONTROLLER) == "gloo":
            yield variable, "the stall check never fires with the Gloo controller. See INSTEP_TIMEOUT."
    if variables.get("HOROVOD_NUM_NCCL_STREAMS") == "0":
        yield "HOROVOD_NUM_NCCL_STREAMS", "Horovod ignores 0"
    if variables.get(CONTROLLER) == "gloo" and variables.get("HOROVOD_MPI_THREADS_DISABLE") == "1":
        yield "HOROVOD_MPI_THREADS_DISABLE", "the controller is Gloo"
    if variables.get(CONTROLLER) == "mpi":
        yield "HOROVOD_GLOO_TIMEOUT_SECONDS", "the controller is MPI"
        yield CONTROLLER, "only the launcher can choose MPI. Start the job with horovodrun --mpi."
