"""Which device a rank has, on accelerators that are stand-ins."""

import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn

from instep.distributed import local, world
from instep.distributed.backends import torch as torch_backend
from instep.distributed.backends.xla import discovery as xla_discovery
from instep.handlers import Checkpoint

on_gloo = pytest.mark.ranks(backends=["gloo"])


@contextmanager
def accelerator(kind="cuda", is_started=False):
    """Four devices. Yields their generators' states, by index. As in torch, some calls start the runtime."""
    states = {}

    def needs_start(function):
        def call(*args):
            assert is_started, f"{kind} was started"
            return function(*args)

        return call

    with mock.patch.multiple(
        getattr(torch, kind),
        is_available=lambda: True,
        device_count=lambda: 4,
        is_initialized=lambda: is_started,
        current_device=needs_start(lambda: 0),
        get_rng_state=needs_start(lambda device: states.get(device.index, "unused")),
        set_rng_state=needs_start(lambda state, device: states.update({device.index: state})),
    ):
        yield states


def backend_of(config):
    """Of the running Gloo job, as if its process group had that configuration."""
    with mock.patch.object(dist, "get_backend_config", lambda group: config):
        return torch_backend.backend.TorchBackend(dist.group.WORLD)


@contextmanager
def no_cuda_calls():
    names = "is_available", "is_initialized", "device_count", "current_device"
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(names, mock.Mock(side_effect=RuntimeError("CUDA")))):
        yield


def test_asking_for_a_rank_with_no_job_makes_no_cuda_call():
    with no_cuda_calls():
        assert [(each.rank, each.size, each.local_rank) for each in (world(), local())] == [(0, 1, 0)] * 2


@on_gloo
def test_asking_for_a_rank_in_a_job_makes_no_cuda_call(ranks):
    def job():
        with no_cuda_calls(), mock.patch.dict(os.environ, clear=True):
            backend = backend_of("cuda:nccl")
            with mock.patch.object(torch_backend, "current", lambda: backend):
                return world().rank, world().size, world().backend, local().rank

    assert ranks.run(job) == [(rank, ranks.size, "nccl", 0) for rank in range(ranks.size)]


@on_gloo
@pytest.mark.parametrize(
    "names",
    [
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ],
    ids=["SLURM", "Open MPI", "MPICH"],
)
def test_a_launchers_local_rank_counts_only_if_it_started_this_rank(ranks, names):
    def gpu(*values, **more):
        environ = dict(zip(names, map(str, values), strict=True)) | more
        with accelerator(), mock.patch.dict(os.environ, environ, clear=True):
            return backend_of("cuda:nccl").device.index

    def job():
        rank, size = world().rank, world().size
        return gpu(0, 1, 0), gpu(rank, size + 1, 3), gpu(rank, size, 3), gpu(rank, size, 3, LOCAL_RANK="2")

    assert ranks.run(job) == [(rank % 4, rank % 4, 3, 2) for rank in range(ranks.size)]


@on_gloo
@pytest.mark.parametrize(
    ("config", "name", "kind"),
    [
        ("xpu:xccl", "xccl", "xpu"),
        ("cpu:gloo,xpu:xccl", "xccl", "xpu"),
        ("cpu:gloo,cuda:nccl", "nccl", "cuda"),
        ("cpu:mpi,cuda:mpi", "mpi", "cpu"),
        ("cpu:gloo,cuda:gloo", "gloo", "cpu"),
    ],
)
def test_a_process_group_has_its_own_name_and_device(ranks, config, name, kind):
    def job():
        with accelerator("cuda"), accelerator("xpu"):
            backend = backend_of(config)
            return backend.name, str(backend.device)

    assert ranks.run(job) == [
        (name, "cpu" if kind == "cpu" else f"{kind}:{r % 4}") for r in range(ranks.size)
    ]


def model_on_gpu(index):
    class OnGpu(torch.Tensor):
        device, is_cpu = torch.device("cuda", index), False

    model = nn.Module()
    model.register_buffer("scale", torch.ones(1).as_subclass(OnGpu), persistent=False)
    return model


def generators_after_a_resume(folder):
    """The resumed job has its model on another GPU."""
    for gpu, epochs in [(1, 1), (2, 2)]:
        with accelerator(is_started=True) as states:
            if epochs == 1:
                states[gpu] = f"of rank {world().rank}"
            trainer = Engine(lambda engine, batch: None)
            Checkpoint({"trainer": trainer, "model": model_on_gpu(gpu)}, folder, resume=True)
            trainer.run([0], max_epochs=epochs)
    return states.get(2)


def test_the_generator_of_the_models_gpu_is_restored_in_one_process(tmp_path):
    assert generators_after_a_resume(tmp_path) == "of rank 0"


@on_gloo
def test_the_generator_of_the_models_gpu_is_restored_on_gloo(ranks, tmp_path):
    assert ranks.run(generators_after_a_resume, tmp_path) == [f"of rank {r}" for r in range(ranks.size)]


def test_a_job_on_the_cpu_saves_and_resumes_without_starting_cuda(tmp_path):
    steps = []
    with accelerator():
        for epochs in (1, 2):
            trainer = Engine(lambda engine, batch: steps.append(engine.state.iteration))
            Checkpoint({"trainer": trainer, "model": nn.Linear(1, 1)}, tmp_path, resume=True)
            trainer.run([0], max_epochs=epochs)
    assert steps == [1, 2]


@pytest.mark.parametrize(("is_spmd", "hosts"), [(True, 4), (True, 1), (False, 4)])
def test_xlas_spmd_mode_is_refused_on_several_hosts(monkeypatch, is_spmd, hosts):
    library = SimpleNamespace(
        _xla_runtime_is_initialized=lambda: True, _xla_get_replication_devices_count=lambda: 0
    )
    runtime = SimpleNamespace(is_spmd=lambda: is_spmd, process_count=lambda: hosts)
    monkeypatch.setitem(sys.modules, "torch_xla", SimpleNamespace(_XLAC=library))
    monkeypatch.setattr(xla_discovery, "xla", lambda module: runtime)
    monkeypatch.setattr(xla_discovery, "_backend_of", lambda rank, size: (rank, size))
    if is_spmd and hosts > 1:
        with pytest.raises(RuntimeError, match=r"SPMD mode on several hosts, and this job has 4.*use_spmd"):
            world()
    else:
        assert xla_discovery.current() == (0, 1)
