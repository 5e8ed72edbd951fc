"""Reads one GPU through NVML."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


class NoGpuError(RuntimeError):
    """There is no driver, or no GPU to read."""


def device_in_use(of_rank: torch.device, shares_process: bool) -> torch.device:
    """The GPU that holds most of this rank's tensors, or else the one that the rank was given."""
    if not shares_process:
        memory = [torch.cuda.memory_allocated(index) for index in range(torch.cuda.device_count())]
        if any(memory):
            return torch.device("cuda", memory.index(max(memory)))
    return of_rank if of_rank.type == "cuda" else torch.device("cuda", torch.cuda.current_device())


class GpuSensor:
    """NVML numbers GPUs in its own way, and ignores CUDA_VISIBLE_DEVICES. Only the UUID is common ground."""

    def __init__(self, nvml: Any, device: torch.device) -> None:
        self._nvml = nvml
        try:
            nvml.nvmlInit()
        except nvml.NVMLError as error:
            raise NoGpuError(f"NVML does not start: {error}") from error
        weakref.finalize(self, _shut_down, nvml)
        self._handle, self._board = self._find(str(torch.cuda.get_device_properties(device).uuid))

    def read(self) -> dict[str, float]:
        """The readings that this GPU supports."""
        nvml, handle, board = self._nvml, self._handle, self._board
        queries: list[Callable[[], dict[str, float]]] = [
            lambda: {"utilization_percent": nvml.nvmlDeviceGetUtilizationRates(handle).gpu},
            self._memory,
            self._temperature,
            lambda: {"power_w": nvml.nvmlDeviceGetPowerUsage(board) / 1000},
            lambda: {"fan_percent": nvml.nvmlDeviceGetFanSpeed(board)},
        ]
        readings = {}
        for query in queries:
            with suppress(nvml.NVMLError):
                readings |= query()
        return {name: float(value) for name, value in readings.items()}

    def _memory(self) -> dict[str, float]:
        memory = self._nvml.nvmlDeviceGetMemoryInfo(self._handle)
        if not memory.total:
            return {}
        return {"memory_mib": memory.used / 2**20, "memory_percent": 100 * memory.used / memory.total}

    def _temperature(self) -> dict[str, float]:
        """The binding and the driver may each lack either call. The second is due to go in CUDA 14."""
        nvml = self._nvml
        for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
            if (query := getattr(nvml, name, None)) is not None:
                with suppress(nvml.NVMLError):
                    return {"temperature_c": query(self._board, nvml.NVML_TEMPERATURE_GPU)}
        return {}

    def _find(self, uuid: str) -> tuple[Any, Any]:
        """The device, and the board that it is on. A MIG instance has no sensors of its own."""
        nvml = self._nvml
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            return handle, handle
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        except nvml.NVMLError as error:
            raise NoGpuError(f"NVML does not find the GPU with the UUID {uuid}: {error}") from error
        with suppress(nvml.NVMLError):
            return handle, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        return handle, handle


def _shut_down(nvml: Any) -> None:
    with suppress(nvml.NVMLError):
        nvml.nvmlShutdown()
