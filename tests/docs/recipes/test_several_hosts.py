"""The recipe's job is preempted under its batch script, and finished under its torchrun command.

No SLURM is involved: stand-ins take the place of srun and scontrol. Both hosts are this one, on loopback.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

from instep.distributed import train_loader

from helpers import free_port
from manual import blocks, script_of

PAGE = "docs/recipes/several-hosts.md"
BATCH_SCRIPT, TORCHRUN = blocks(PAGE, "sh")
STEPS = 300

# srun's status is the highest of its tasks'.
SRUN = """
srun() {
    export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2] SLURM_LOCALID=0
    export SLURM_STEP_TASKS_PER_NODE='1(x2)'
    SLURM_PROCID=0 SLURM_NODEID=0 "$@" & first=$!
    SLURM_PROCID=1 SLURM_NODEID=1 "$@"; second=$?
    wait $first; first=$?
    return $((first > second ? first : second))
}
scontrol() { echo "scontrol $*"; }
python() { "$PYTHON" -c "$WRAPPER" "$@"; }
"""
SIGNALLED_AT_STEP_30 = """
import itertools, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)
register_optimizer_step_post_hook(lambda *_: next(steps) == 30 and signal.raise_signal(signal.SIGUSR1))
runpy.run_path(sys.argv[1], run_name="__main__")
"""
AGENT = 'torchrun() { "$PYTHON" -m torch.distributed.run --local-addr=127.0.0.1 "$@"; }\n'


def run_shells(scripts, folder, **environ):
    """The status and the standard output of each."""
    environ = os.environ | {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"} | environ
    environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": folder, "env": environ, "stdout": subprocess.PIPE, "text": True}
    shells = [subprocess.Popen(["bash", "-c", each], start_new_session=True, **options) for each in scripts]
    try:
        outputs = [shell.communicate(timeout=400)[0] for shell in shells]
    finally:
        for shell in shells:
            # On this signal torchrun ends its workers, which are in sessions of their own.
            if shell.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
    return [(shell.returncode, output) for shell, output in zip(shells, outputs, strict=True)]


def saved_in(folder):
    (path,) = folder.glob("checkpoints/*.pt")
    return torch.load(path)


def weight_from_one_plain_process():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        x = torch.randn(200, 1)
        model = torch.nn.Linear(1, 1)
    optimizer, loader = torch.optim.SGD(model.parameters(), lr=0.002), train_loader(x, batch_size=8)
    for batch in (batch.cpu() for _ in range(12) for batch in loader):
        optimizer.zero_grad()
        (model(batch) - 3 * batch).square().mean().backward()
        optimizer.step()
    return model.weight.item()


@pytest.mark.slow
def test_the_job_is_requeued_by_slurm_and_finished_by_torchrun(tmp_path):
    script_of(PAGE, tmp_path / "train.py")
    slurm = {"SLURM_JOB_ID": "4711", "MASTER_PORT": str(free_port())}
    preempted = run_shells([SRUN + BATCH_SCRIPT], tmp_path, WRAPPER=SIGNALLED_AT_STEP_30, **slurm)
    assert preempted == [(75, "scontrol requeue 4711\n")]
    assert 30 <= saved_in(tmp_path)["trainer"]["iteration"] < STEPS

    assert "host0:29400" in TORCHRUN
    agent = AGENT + TORCHRUN.replace("host0:29400", f"127.0.0.1:{free_port()}")
    (shown,) = blocks(PAGE, "text")
    assert sorted(run_shells([agent, agent], tmp_path)) == [(0, ""), (0, shown)]
    saved, weight = saved_in(tmp_path), weight_from_one_plain_process()
    assert saved["trainer"]["iteration"] == STEPS
    assert saved["model"]["weight"].item() == pytest.approx(weight, abs=1e-5)
    assert shown == f"2 ranks, weight {weight:.2f}\n"
