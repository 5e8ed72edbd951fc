"""`launch` under torchrun, horovodrun, mpirun and srun."""

import importlib
import os
import pty
import shutil
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from instep.distributed import launch
from instep.distributed.backends.horovod import horovod_has_mpi
from instep.distributed.launcher.external import outer_launcher

from helpers import free_port, run_python

launching = importlib.import_module("instep.distributed.launcher.launch")

SCRIPT = """
import sys, warnings
from instep.distributed import launch, world

def job(base):
    return world().all_reduce(base + world().rank), world().backend, world().local_rank

if __name__ == "__main__":
    with warnings.catch_warnings(record=True) as caught:
        launch(job, 0, **eval(sys.argv[1]))
        results = launch(job, 10, nprocs=2)
    print(f"{results} {[str(each.message) for each in caught]}\\n", end="")
"""
RESULTS = [(21, "gloo", 0), (21, "gloo", 1)]
JOINED = f"{RESULTS} []\n"

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
}
TORCHRUN = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}


def open_mpi(rank=0, size=2, local_size=2):
    values = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def mpich(rank=0, size=2, local_size=2):
    names = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
    return dict(zip(names, map(str, (rank, size, rank % local_size, local_size)), strict=True))


def srun(rank):
    return STEP | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}


def under(environ):
    return mock.patch.dict(os.environ, environ, clear=True)


def name_of_launcher(environ):
    with under(environ):
        return (outer := outer_launcher()) and outer.name


def torch_environ(environ):
    with under(environ):
        return outer_launcher().torch_environ()


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    return tmp_path / "job.py"


def run_tasks(environs, *arguments):
    common = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    tasks = [
        subprocess.Popen([sys.executable, *arguments], env=common | own, stdout=subprocess.PIPE, text=True)
        for own in environs
    ]
    try:
        return [task.communicate(timeout=200)[0] for task in tasks]
    finally:
        for task in tasks:
            task.kill()


def torchrun(*arguments):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments)


def mpirun(*arguments):
    if shutil.which("mpirun") is None:
        leave = pytest.fail if os.environ.get("INSTEP_TESTS_MUST_RUN") else pytest.skip
        leave("mpirun is missing. Install Open MPI, such as with: apt install openmpi-bin")
    options = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    command = ["mpirun", *options, "-n", "2", sys.executable, *map(str, arguments)]
    environ = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
    )


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        pytest.param({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, None, id="sbatch"),
        pytest.param(STEP, "srun", id="srun"),
        pytest.param(STEP | {"SLURM_STEP_NUM_TASKS": "1"}, None, id="srun with one task"),
        pytest.param(STEP | {"PMI_RANK": "0", "PMI_SIZE": "4"}, "srun", id="srun --mpi=pmi2"),
        pytest.param(STEP | TORCHRUN, "torchrun", id="srun torchrun"),
        pytest.param(open_mpi() | TORCHRUN, "torchrun", id="mpirun torchrun"),
        pytest.param(STEP | open_mpi(), "mpirun", id="Open MPI in an allocation"),
        pytest.param(STEP | mpich(0, 4, 1), "mpirun", id="MPICH in an allocation"),
        pytest.param({"PMI_RANK": "0", "PMI_SIZE": "4"}, "mpirun", id="PMI alone"),
        pytest.param(open_mpi(0, 1, 1), None, id="one task of Open MPI"),
        pytest.param(STEP | mpich(0, 1, 1), None, id="one task of MPICH in an allocation"),
        pytest.param({"HOROVOD_RANK": "1", "HOROVOD_SIZE": "2"}, "horovodrun", id="horovodrun"),
    ],
)
def test_the_launcher_that_started_the_ranks_is_recognised(environ, name):
    assert name_of_launcher(environ) == name


@contextmanager
def task_with(stdin):
    with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
        try:
            yield {"SLURM_TASK_PID": str(task.pid)}
        finally:
            task.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_sruns_shell_is_no_launcher_but_an_srun_from_it_is():
    shell = STEP | {"SLURM_PTY_PORT": "40000"}
    assert name_of_launcher(shell) is None
    assert name_of_launcher(shell | {"SLURM_PROCID": "1"}) == "srun"
    assert name_of_launcher(shell | {"SLURM_TASK_PID": str(os.getpid())}) == "srun"
    with task_with(subprocess.PIPE) as wrapper:
        assert name_of_launcher(shell | wrapper) == "srun"
    ours, terminal = pty.openpty()
    with open(ours), open(terminal), task_with(terminal) as bash:
        assert name_of_launcher(shell | bash) is None


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[007-009,12],cpu1", "gpu007"), ("a,b[1-2]", "a"), ("r[1-2]n[3,5]", "r1n3")]
)
def test_the_first_node_of_a_step_hosts_the_store(nodes, first):
    assert torch_environ(STEP | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_the_tasks_of_a_node_are_read_from_sruns_list():
    by_node = (STEP | {"SLURM_STEP_TASKS_PER_NODE": "12(x2),3", "SLURM_NODEID": node} for node in "012")
    assert [torch_environ(each)["LOCAL_WORLD_SIZE"] for each in by_node] == ["12", "12", "3"]


def test_mpi_jobs_on_one_host_meet_apart():
    def port(rank, job):
        return torch_environ(open_mpi(rank) | {"PMIX_NAMESPACE": job})["MASTER_PORT"]

    assert port(0, "101") == port(1, "101") != port(0, "102")


@pytest.mark.parametrize(("mpi", "cure"), [(open_mpi, "-x MASTER_ADDR="), (mpich, "-genv MASTER_ADDR ")])
def test_mpi_on_several_hosts_needs_an_address(mpi, cure):
    with under(mpi(3, 4)), pytest.raises(RuntimeError, match=f"4 ranks on several hosts.*{cure}"):
        launch(print, backend="gloo")
    assert torch_environ(mpi(3, 4) | {"MASTER_ADDR": "first"}) == {
        "RANK": "3",
        "WORLD_SIZE": "4",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "first",
        "MASTER_PORT": "29500",
    }
    assert torch_environ(mpi() | {"MASTER_PORT": "1234"})["MASTER_PORT"] == "1234"


@pytest.mark.parametrize(("has_mpi", "backend"), [(True, "horovod"), (False, "gloo")])
def test_open_mpi_runs_horovod_by_default_only_if_that_has_mpi(monkeypatch, has_mpi, backend):
    monkeypatch.setitem(sys.modules, "horovod.torch", SimpleNamespace(mpi_built=lambda: has_mpi))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(launching, "_join", join := mock.Mock(side_effect=InterruptedError))
    monkeypatch.setattr(launching, "running_backend", lambda: None)
    with under(open_mpi()), pytest.raises(InterruptedError):
        launch(print)
    assert join.call_args.args[1] == backend


@pytest.mark.parametrize(
    ("has_mpi", "cause"), [(False, "not installed with MPI"), (True, "finds 1 of the 2")]
)
def test_a_horovod_that_cannot_join_the_mpi_job_is_an_error(monkeypatch, has_mpi, cause):
    monkeypatch.setattr(launching, "horovod_has_mpi", lambda: has_mpi)
    monkeypatch.setattr(launching, "launcher_for", mock.Mock())
    with under(open_mpi()), pytest.raises(RuntimeError, match=f"Horovod cannot join.*{cause}"):
        launch(pytest.fail, backend="horovod")


@pytest.mark.slow
def test_joins_torchrun_and_says_what_it_cannot_honour(script):
    said = [
        "torchrun started this job, so it runs on gloo and not on xla",
        "torchrun started this job, so its size is 2 and nprocs=5 has no effect",
    ]
    assert torchrun(script, "dict(backend='xla', nprocs=5)") == f"{RESULTS} {said}\n" * 2


@pytest.mark.slow
@pytest.mark.parametrize("variables", [srun, mpich])
def test_joins_tasks_that_have_a_launchers_variables(script, variables):
    port = {"MASTER_PORT": str(free_port())} if variables is srun else {}
    assert (
        run_tasks([variables(rank) | port for rank in (0, 1)], script, "dict(backend='gloo')") == [JOINED] * 2
    )


@pytest.mark.slow
def test_nprocs_may_count_the_ranks_of_one_host():
    code = (
        "from instep.distributed import launch, world\n"
        "print([launch(lambda: world().local_rank, backend='gloo', nprocs=n) for n in (1, 1, 2)])"
    )
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    hosts = [open_mpi(rank, local_size=1) | address for rank in (0, 1)]
    assert (
        run_tasks(hosts, "-W", "error:mpirun", "-W", "error:This job", "-c", code)
        == [f"{[[0, 0]] * 3}\n"] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", ["dict(backend='gloo', nprocs=2)", "{}"])
def test_joins_open_mpis_mpirun(script, options):
    if options == "{}" and horovod_has_mpi():
        pytest.skip("Horovod is the default here")
    done = mpirun(script, options)
    assert (done.stdout, done.returncode) == (JOINED * 2, 0), done.stderr


@pytest.mark.slow
def test_a_script_in_sruns_shell_starts_its_own_ranks(script):
    shell = STEP | {"SLURM_PTY_PORT": "40000"}
    assert run_python(script, "dict(backend='gloo', nprocs=2)", env=shell) == JOINED


PARENT = """
import os, subprocess, sys
import torch.distributed as dist
from instep.distributed import launch, world

def job():
    if world().rank == 1:
        subprocess.run([sys.executable, sys.argv[1], "dict(nprocs=2)"], check=True, timeout=150)
    world().barrier()

if "RANK" in os.environ:
    dist.init_process_group("gloo")
    job()
else:
    launch(job, backend="gloo")
"""


@pytest.mark.slow
@pytest.mark.parametrize("outer", ["torchrun", "srun"])
def test_a_subprocess_of_a_rank_starts_its_own_ranks(script, tmp_path, outer):
    (parent := tmp_path / "parent.py").write_text(PARENT)
    if outer == "torchrun":
        assert torchrun(parent, script) == JOINED
    else:
        port = {"MASTER_PORT": str(free_port())}
        assert run_tasks([srun(rank) | port for rank in (0, 1)], parent, script) == ["", JOINED]
