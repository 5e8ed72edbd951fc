"""Puts the readings of this rank's GPU among the engine's metrics."""

import warnings
from typing import Any

import torch
from ignite.engine import Engine, Events

from ...common.arguments import check_int
from ...common.optional import require
from ...distributed.discovery import GroupLike, channel_of, resolve
from ..engine.phases import Phase, add_in_phase
from ..engine.reporting import at_every, filtered_alone
from ..engine.run import Run
from .sensor import GpuSensor, NoGpuError, device_in_use


class GpuStats:
    """Writes the utilization, memory, temperature and power of this rank's GPU to ``engine.state.metrics``.

    It needs ``pip install nvidia-ml-py``. `TensorBoard` logs the readings like any other metric. They are
    ``gpu/utilization_percent``, ``gpu/memory_mib``, ``gpu/memory_percent``, ``gpu/temperature_c``,
    ``gpu/power_w`` and ``gpu/fan_percent``. Memory is that of the whole device. A reading that the GPU lacks
    is left out. With no GPU or no driver, the handler warns once and writes nothing.

    It finds the GPU by its UUID, so ``CUDA_VISIBLE_DEVICES`` and ``CUDA_DEVICE_ORDER`` do not matter. A MIG
    instance reports its own memory, and the temperature, power and fan of its board.

    Example:
        >>> trainer = Engine(lambda engine, batch: None)
        >>> GpuStats(every=10).attach(trainer)

    Args:
        device: The GPU to read. By default it is the one that holds most of this rank's tensors.
        all_ranks: Give every rank the readings of all, under names such as ``gpu/power_w/rank_1``. The ranks
            then communicate at each reading, so attach the handler on all of them, to an engine that takes
            equally many steps on each, such as the trainer.
        event: When to read.
        every: Read only at every n-th of these events.
        group: The ranks that ``all_ranks`` covers, by default all.

    Note:
        It has run only against a fake NVML and a fake CUDA. Its tests for a real GPU are marked ``gpu``, and
        have not run. The lookup of MIG instances follows NVML's documentation, and is unverified.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        *,
        all_ranks: bool = False,
        event: Any = Events.ITERATION_COMPLETED,
        every: int = 1,
        group: GroupLike = None,
    ) -> None:
        _import_nvml()
        if isinstance(device, int):
            device = f"cuda:{check_int('device', device, minimum=0)}"
        self.device = None if device is None else torch.device(device)
        self.all_ranks = all_ranks
        self._event, self._group = at_every(event, check_int("every", every, minimum=1)), group
        self._sensor: GpuSensor | None = None
        self._has_looked = False

    def attach(self, engine: Engine, name: str = "gpu") -> None:
        """Attaches the handler to ``engine``. ``name`` is the first part of each reading's name."""
        written: list[str] = []

        def measure(engine: Engine) -> None:
            readings = {f"{name}/{reading}": value for reading, value in self._read().items()}
            for stale in written:
                engine.state.metrics.pop(stale, None)
            engine.state.metrics.update(readings)
            written[:] = readings

        event = self._event if self.all_ranks else filtered_alone(self._event)
        add_in_phase(Run.of(engine).engine, event, measure, Phase.MEASURE)

    def _read(self) -> dict[str, float]:
        channel = channel_of(self._group)
        with channel.guard("GpuStats"):
            if not self._has_looked:
                self._look_for_gpu()
            own = self._sensor.read() if self._sensor else {}
        if not self.all_ranks:
            return own
        by_rank = enumerate(channel.gather("GpuStats(all_ranks=True)", own))
        return {f"{name}/rank_{rank}": value for rank, each in by_rank for name, value in each.items()}

    def _look_for_gpu(self) -> None:
        try:
            self._sensor = GpuSensor(_import_nvml(), self._gpu())
        except NoGpuError as error:
            warnings.warn(f"GpuStats has nothing to report: {error}", stacklevel=1)
        self._has_looked = True

    def _gpu(self) -> torch.device:
        if not torch.cuda.is_available():
            raise NoGpuError("torch sees no CUDA device")
        if self.device is None:
            job = resolve(None)
            return device_in_use(job.device, shares_process=job.backend == "threads")
        if self.device.type != "cuda":
            raise NoGpuError(f"{self.device} is not a CUDA device")
        if (self.device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {self.device}, but torch sees {torch.cuda.device_count()} GPUs")
        return self.device


def _import_nvml() -> Any:
    return require("pynvml", feature="GpuStats", install="pip install nvidia-ml-py")
