import gc
import os
import subprocess
import sys

import pynvml
import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.handlers import GpuStats, TensorBoard

from event_files import scalars
from fake_gpus import MIG_OF_GPU_2, NEW_TEMPERATURE, OLD_TEMPERATURE, UUIDS, fake_gpus
from helpers import exchanges_so_far

BUSY = "gpu/utilization_percent"
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU")
without_real_gpus = pytest.mark.ranks(backends=["gloo", "threads", "horovod", "xla"])


def readings(*handlers, steps=1):
    engine = Engine(lambda engine, batch: None)
    for handler in handlers or [GpuStats()]:
        handler.attach(engine)
    return engine.run(range(steps)).metrics


@without_real_gpus
def test_each_rank_reads_its_own_gpu_and_never_communicates(ranks):
    def job():
        with fake_gpus(CUDA_VISIBLE_DEVICES="3,1", **BY_BUS):
            before = exchanges_so_far()
            return readings()[BUSY], exchanges_so_far() - before

    assert ranks.run(job) == [(busy, 0) for busy in [40, 20, 40, 20, 40][: ranks.size]]


@without_real_gpus
def test_all_ranks_readings_reach_the_log(ranks, tmp_path):
    def job():
        with fake_gpus(**BY_BUS):
            engine = Engine(lambda engine, batch: 0.0)
            TensorBoard(tmp_path).attach(engine)
            GpuStats(all_ranks=True, every=2).attach(engine)
            return engine.run(range(5)).metrics

    first, *others = ranks.run(job)
    assert others == [first] * (ranks.size - 1)
    logged = scalars(tmp_path)
    for rank in range(ranks.size):
        busy = 10 * (rank % 4 + 1)
        assert logged[f"train/{BUSY}/rank_{rank}"] == [(2, busy), (4, busy), (5, busy)]


@without_real_gpus
@pytest.mark.ranks(min_size=2)
def test_a_rank_with_no_gpu_still_takes_part(ranks):
    def job():
        with fake_gpus(**BY_BUS):
            metrics = readings(GpuStats("cpu" if world().rank else 0, all_ranks=True), steps=2)
            return [name for name in metrics if name.startswith(BUSY)]

    with pytest.warns(UserWarning, match="cpu is not a CUDA device"):
        assert ranks.run(job) == [[f"{BUSY}/rank_0"]] * ranks.size


@pytest.mark.parametrize(
    ("environ", "busy"),
    [
        ({}, [30, 10, 40, 20]),
        (BY_BUS, [10, 20, 30, 40]),
        ({"CUDA_VISIBLE_DEVICES": "3,0"}, [20, 30]),
        ({"CUDA_VISIBLE_DEVICES": f"{UUIDS[3]},{UUIDS[0]}"}, [40, 10]),
        ({"CUDA_VISIBLE_DEVICES": "GPU-cc,GPU-b"}, [30, 20]),
    ],
)
def test_visible_devices_and_their_order(environ, busy):
    with fake_gpus(**environ):
        assert [readings(GpuStats(index))[BUSY] for index in range(len(busy))] == busy


def test_the_readings_and_their_units():
    with fake_gpus(**BY_BUS):
        assert readings(GpuStats("cuda:1")) == {
            BUSY: 20,
            "gpu/memory_mib": 1024,
            "gpu/memory_percent": 12.5,
            "gpu/temperature_c": 61,
            "gpu/power_w": 251.5,
            "gpu/fan_percent": 31,
        }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("not_in_binding", "not_in_driver", "temperature", "uses_old_call"),
    [
        pytest.param([], [], 61, False, id="both calls"),
        pytest.param([NEW_TEMPERATURE], [], 61, True, id="old binding"),
        pytest.param([], [NEW_TEMPERATURE], 61, True, id="old driver"),
        pytest.param([OLD_TEMPERATURE], [], 61, False, id="binding without the old call"),
        pytest.param([], [OLD_TEMPERATURE], 61, False, id="driver without the old call"),
        pytest.param([OLD_TEMPERATURE], [NEW_TEMPERATURE], None, False, id="binding too new for the driver"),
        pytest.param([NEW_TEMPERATURE], [OLD_TEMPERATURE], None, True, id="driver too new for the binding"),
    ],
)
def test_the_temperature_comes_from_the_newest_call_there_is(
    not_in_binding, not_in_driver, temperature, uses_old_call
):
    with fake_gpus(**BY_BUS) as machine:
        machine.nvml.missing = set(not_in_binding)
        machine.nvml.broken = dict.fromkeys(not_in_driver, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        metrics = readings(GpuStats(1))
    assert metrics.get("gpu/temperature_c") == temperature
    assert metrics["gpu/power_w"] == 251.5
    assert (OLD_TEMPERATURE in machine.nvml.called) == uses_old_call


def test_a_mig_instance_has_its_own_memory_and_the_sensors_of_its_board():
    with fake_gpus(CUDA_VISIBLE_DEVICES=MIG_OF_GPU_2):
        metrics = readings()
    assert BUSY not in metrics
    assert (metrics["gpu/memory_percent"], metrics["gpu/temperature_c"]) == (50, 62)


def test_it_reads_the_gpu_that_holds_the_tensors():
    with fake_gpus(**BY_BUS) as machine:
        machine.cuda.memory = {0: 512, 2: 2**20}
        assert readings()[BUSY] == 30


@pytest.mark.parametrize(
    "error",
    [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND],
)
def test_a_reading_that_fails_is_left_out_and_its_old_value_goes(error):
    with fake_gpus() as machine:
        engine = Engine(lambda engine, batch: None)
        GpuStats().attach(engine, "card")
        engine.on(Events.ITERATION_STARTED(once=2))(
            lambda: machine.nvml.broken.update(nvmlDeviceGetFanSpeed=error)
        )
        metrics = engine.run(range(2)).metrics
    assert len(metrics) == 5
    assert "card/power_w" in metrics
    assert "card/fan_percent" not in metrics


@pytest.mark.parametrize(
    ("environ", "broken", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, {}, "no CUDA device"),
        ({}, {"nvmlInit": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}, "NVML does not start"),
        ({}, {"nvmlDeviceGetHandleByUUID": pynvml.NVML_ERROR_NOT_FOUND}, "UUID cccccccc"),
    ],
)
def test_with_nothing_to_read_it_warns_once(environ, broken, message):
    with fake_gpus(**environ) as machine, pytest.warns(UserWarning, match=message) as caught:
        machine.nvml.broken = broken
        assert readings(steps=3) == {}
    assert len(caught) == 1


def test_nvml_is_started_once_at_the_first_reading_and_shut_down_once():
    with fake_gpus() as machine:
        stats = GpuStats()
        assert machine.nvml.sessions == 0
        readings(stats, steps=3)
        readings(stats)
        assert machine.nvml.sessions == 1
        del stats
        gc.collect()
        assert machine.nvml.sessions == 0


def test_a_device_that_is_not_there():
    with fake_gpus(), pytest.raises(ValueError, match="cuda:4, but torch sees 4 GPUs"):
        readings(GpuStats(4))


@pytest.mark.gpu
@needs_gpu
def test_a_real_gpu_shows_the_memory_that_is_taken():
    torch.cuda.empty_cache()
    small = torch.ones(1, device="cuda")
    before = readings()
    large = small.repeat(2**28)
    after = readings()
    assert after["gpu/memory_mib"] - before["gpu/memory_mib"] == pytest.approx(large.nbytes / 2**20, rel=0.2)
    assert 0 < after["gpu/memory_percent"] <= 100
    assert 0 < after["gpu/temperature_c"] < 120


@pytest.mark.gpu
@pytest.mark.slow
@needs_gpu
def test_a_real_gpu_is_found_under_visible_devices():
    uuid = f"GPU-{torch.cuda.get_device_properties(torch.cuda.device_count() - 1).uuid}"
    script = """if True:
        import pynvml
        from instep.handlers import GpuStats
        stats = GpuStats()
        stats._read()
        print(pynvml.nvmlDeviceGetUUID(stats._sensor._handle))
    """
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": uuid[:12]}
    assert subprocess.check_output([sys.executable, "-c", script], env=environ, text=True).strip() == uuid


@pytest.mark.ranks(backends=["nccl"])
def test_each_rank_of_a_real_job_has_readings(ranks):
    for metrics in ranks.run(lambda: readings(GpuStats(all_ranks=True))):
        assert all(metrics[f"gpu/memory_mib/rank_{rank}"] > 0 for rank in range(ranks.size))
