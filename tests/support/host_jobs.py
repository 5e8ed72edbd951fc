"""Starts a script on several hosts as each launcher would, and follows what it prints."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests" / "hosts" / "scripts"
STORE_PORT = 29500
# Far more than a busy machine needs. A test that passes never waits this long.
PATIENCE = 150
# The user's own settings would hide what instep does without them.
_NOT_INHERITED = (
    "GLOO_",
    "NCCL_",
    "MASTER_",
    "SLURM_",
    "TORCH_",
    "TORCHELASTIC_",
    "INSTEP_",
    "OMPI_",
    "PMI_",
)


def wait_until(condition, what, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"Waited {seconds:.0f} s for {what}"
        time.sleep(0.05)
    return result


class Task:
    """One command on one host. Its standard output and error go to ``log``."""

    def __init__(self, host, command, environ, log):
        self.host, self.log = host, log
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        common = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONUNBUFFERED": "1"}
        with open(log, "w") as file:
            self.process = host.start(
                [sys.executable, *command],
                env=inherited | common | {name: str(value) for name, value in environ.items()},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for(self, pattern, seconds=PATIENCE):
        def search():
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.output, re.MULTILINE)
            assert match or not has_ended, f"{self.host.name} ended without printing {pattern!r}"
            return match

        return wait_until(search, f"{self.host.name} to print {pattern!r}", seconds)

    def status(self, seconds=PATIENCE):
        wait_until(lambda: self.process.poll() is not None, f"{self.host.name} to end", seconds)
        return self.process.returncode


class Launchers:
    """``command`` is a script with its arguments, after any options of torchrun. Keywords are variables."""

    def __init__(self, folder):
        self.tasks = []
        self._folder = folder

    def python(self, host, command, **environ):
        self.tasks.append(Task(host, command, environ, self._folder / f"{len(self.tasks)}-{host.name}.log"))
        return self.tasks[-1]

    def by_hand(self, hosts, command, size=None, **environ):
        """Rank n on host n, with the variables that torch reads. Rank 0 holds the store."""
        common = {"WORLD_SIZE": size or len(hosts), "MASTER_ADDR": "host0", "MASTER_PORT": STORE_PORT}
        return [self.python(host, command, **common | environ, RANK=host.index) for host in hosts]

    def srun(self, hosts, command, per_host=1, **environ):
        size = len(hosts) * per_host
        common = {
            "SLURM_JOB_ID": 4711,
            "SLURM_STEP_ID": 0,
            "SLURM_NTASKS": size,
            "SLURM_STEP_NUM_TASKS": size,
            "SLURM_STEP_NUM_NODES": len(hosts),
            "SLURM_STEP_NODELIST": f"host[0-{len(hosts) - 1}]",
        }
        tasks = []
        for rank in range(size):
            node, local_rank = divmod(rank, per_host)
            own = {"SLURM_PROCID": rank, "SLURM_LOCALID": local_rank, "SLURM_NODEID": node}
            tasks.append(self.python(hosts[node], command, **common | own | environ))
        return tasks

    def torchrun(self, hosts, command, **environ):
        """One agent on each host, with fixed ranks. That of host0 holds the store."""
        options = [f"--nnodes={len(hosts)}", "--master-addr=host0", f"--master-port={STORE_PORT}"]
        return [
            self._agent(host, [*options, f"--node-rank={host.index}", *command], environ) for host in hosts
        ]

    def elastic(self, hosts, command, nodes="2", meet_at="host0", **environ):
        """Agents that restart their workers, and that others can join. Ranks go by the hosts' names."""
        options = [f"--nnodes={nodes}", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=job"]
        options += [f"--rdzv-endpoint={meet_at}", "--rdzv-conf=last_call_timeout=3,keep_alive_interval=2"]
        return [self._agent(host, [*options, *command], environ) for host in hosts]

    def _agent(self, host, arguments, environ):
        return self.python(host, ["-m", "torch.distributed.run", *arguments], **environ)


def assert_all_succeed(tasks):
    """Fails as soon as one does, since the others may then wait for long."""

    def have_ended():
        statuses = [task.process.poll() for task in tasks]
        assert not any(statuses), f"The statuses are {statuses}"
        return None not in statuses

    wait_until(have_ended, "the job to end")


def assert_no_alarm(tasks):
    for task in tasks:
        # Once the workers have ended, torchrun's agents race to leave the store, and the loser logs it.
        of_workers = re.sub(r"(?m)^.* torch/distributed/elastic/\S+\] .*$", "", task.output)
        assert not re.search(r"instep: |LateRankWarning|Traceback", of_workers)
