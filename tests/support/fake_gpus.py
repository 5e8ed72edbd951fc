"""A machine with four GPUs, as CUDA and NVML each see it. No real driver is involved."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pynvml
import torch

from instep.distributed import world
from instep.handlers.gpu_stats import handler as gpu_stats
from instep.handlers.gpu_stats import sensor as gpu_sensor

UUIDS = [f"GPU-{digit * 8}-0000-0000-0000-000000000000" for digit in "abcd"]
MIG_OF_GPU_2 = "MIG-eeeeeeee-0000-0000-0000-000000000000"
FASTEST_FIRST = [2, 0, 3, 1]
# The installed binding may have only one of them.
NEW_TEMPERATURE, OLD_TEMPERATURE = "nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"


class FakeNvml:
    """GPU i is 10 (i + 1) % busy.

    ``broken`` has the error that each function raises, ``missing`` the functions that the binding lacks,
    and ``called`` those that were called.
    """

    NVMLError, NVML_TEMPERATURE_GPU = pynvml.NVMLError, pynvml.NVML_TEMPERATURE_GPU

    def __init__(self):
        self.broken, self.missing, self.called, self.sessions = {}, set(), set(), 0

    def __getattr__(self, name):
        if name in self.missing:
            raise AttributeError(name)
        assert hasattr(pynvml, name) or name in (NEW_TEMPERATURE, OLD_TEMPERATURE)

        def call(*args):
            self.called.add(name)
            if name in self.broken:
                raise pynvml.NVMLError(self.broken[name])
            return getattr(self, "_" + name.removeprefix("nvml").removeprefix("DeviceGet"))(*args)

        return call

    def _Init(self):
        self.sessions += 1

    def _Shutdown(self):
        self.sessions -= 1

    def _HandleByUUID(self, uuid):
        if uuid not in [*UUIDS, MIG_OF_GPU_2]:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def _DeviceHandleFromMigDeviceHandle(self, handle):
        return {MIG_OF_GPU_2: UUIDS[2]}[handle]

    def _UtilizationRates(self, handle):
        return SimpleNamespace(gpu=10 * (self._board(handle) + 1), memory=99)

    def _MemoryInfo(self, handle):
        return SimpleNamespace(used=2**30, total=2**31 if handle == MIG_OF_GPU_2 else 2**33)

    def _Temperature(self, handle, sensor):
        return 60 + self._board(handle)

    _TemperatureV = _Temperature

    def _PowerUsage(self, handle):
        return 250_500 + 1000 * self._board(handle)

    def _FanSpeed(self, handle):
        return 30 + self._board(handle)

    def _board(self, handle):
        if handle == MIG_OF_GPU_2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return UUIDS.index(handle)


class FakeCuda:
    """Each rank has chosen the visible GPU of its own number, and holds ``memory`` on each."""

    def __init__(self, environ):
        order = range(4) if environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" else FASTEST_FIRST
        every = [UUIDS[index] for index in order]
        self._visible = [
            every[int(entry)]
            if entry.isdigit()
            else next(uuid for uuid in [*UUIDS, MIG_OF_GPU_2] if uuid.startswith(entry))
            for entry in environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",")
            if entry
        ]
        self.memory = {}

    def is_available(self):
        return bool(self._visible)

    def device_count(self):
        return len(self._visible)

    def current_device(self):
        return world().rank % len(self._visible)

    def memory_allocated(self, index):
        return self.memory.get(index, 0)

    def get_device_properties(self, device):
        index = self.current_device() if device.index is None else device.index
        return SimpleNamespace(uuid=self._visible[index][len("GPU-") :])


@contextmanager
def fake_gpus(**environ):
    """All ranks enter it together. Only GpuStats sees the fakes."""
    nvml, cuda = FakeNvml(), FakeCuda(environ)
    fake_torch = SimpleNamespace(cuda=cuda, device=torch.device)
    patches = [
        mock.patch.object(gpu_stats, "require", lambda *args, **kwargs: nvml),
        mock.patch.object(gpu_stats, "torch", fake_torch),
        mock.patch.object(gpu_sensor, "torch", fake_torch),
    ]
    # Ranks that are threads share the modules, so one of them patches for all.
    if world().all_gather(os.getpid()).index(os.getpid()) != world().rank:
        patches = []
    for patch in patches:
        patch.start()
    try:
        world().barrier()
        yield SimpleNamespace(nvml=nvml, cuda=cuda)
        world().barrier()
    finally:
        for patch in patches:
            patch.stop()
