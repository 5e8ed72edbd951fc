"""Recognises the launcher that started this process, if any did."""

import os
import re
import zlib
from dataclasses import dataclass

from ..backends.launcher_variables import HOROVODRUN, MPICH, OPEN_MPI, SRUN, TORCHRUN, Variables

_TORCHS_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class OuterLauncher:
    """``name`` is "torchrun", "horovodrun", "mpirun" or "srun"."""

    name: str
    variables: Variables

    @property
    def size(self) -> int | None:
        return _number(self.variables.size)

    @property
    def local_size(self) -> int | None:
        """The number of ranks on this host, if the launcher says."""
        return _tasks_on_this_node() if self.variables is SRUN else _number(self.variables.local_size)

    def torch_environ(self) -> dict[str, str]:
        """The variables that torchrun would have set. The user's own address and port are kept."""
        if self.variables is TORCHRUN:
            return {}
        rank = os.environ[self.variables.rank]
        address, port = _meeting_place_of_step() if self.variables is SRUN else self._meeting_place_of_mpi()
        return {
            "RANK": rank,
            "LOCAL_RANK": os.environ.get(self.variables.local_rank, rank),
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": os.environ.get("MASTER_ADDR", address),
            "MASTER_PORT": os.environ.get("MASTER_PORT", str(port)),
        } | ({} if self.local_size is None else {"LOCAL_WORLD_SIZE": str(self.local_size)})

    def _meeting_place_of_mpi(self) -> tuple[str, int]:
        """MPI's variables name no host."""
        has_address = "MASTER_ADDR" in os.environ
        if not has_address and self.local_size not in (None, self.size):
            option = "-x MASTER_ADDR=HOST" if self.variables is OPEN_MPI else "-genv MASTER_ADDR HOST"
            raise RuntimeError(
                f"mpirun started {self.size} ranks on several hosts, and they do not know where to meet. "
                f"Set MASTER_ADDR to the host of rank 0 for all of them: mpirun {option} ..."
            )
        if job := next(filter(None, map(os.environ.get, self.variables.job)), None):
            return "127.0.0.1", _port_of(zlib.crc32(job.encode()))
        # The ranks of one host have one parent. Those of several have nothing in common.
        is_on_one_host = not has_address or self.local_size == self.size
        return "127.0.0.1", _port_of(os.getppid()) if is_on_one_host else _TORCHS_DEFAULT_PORT


def outer_launcher() -> OuterLauncher | None:
    """The innermost one, as in ``srun torchrun``, or mpirun inside an allocation."""
    if TORCHRUN.are_for_this_process() and TORCHRUN.size in os.environ and "MASTER_ADDR" in os.environ:
        return OuterLauncher("torchrun", TORCHRUN)
    if HOROVODRUN.are_for_this_process():
        return OuterLauncher("horovodrun", HOROVODRUN)
    for mpi in (OPEN_MPI, MPICH):
        if mpi.are_for_this_process() and not (mpi is MPICH and _is_sruns_pmi()):
            # Any step around it is that of mpirun's own daemons.
            return OuterLauncher("mpirun", mpi) if _has_several(mpi) else None
    if SRUN.are_for_this_process() and _has_several(SRUN) and not _was_typed_in_sruns_shell():
        return OuterLauncher("srun", SRUN)
    return None


def _has_several(variables: Variables) -> bool:
    return (_number(variables.size) or 1) > 1


def _is_sruns_pmi() -> bool:
    """``srun --mpi=pmi2`` sets MPICH's rank and size too."""
    is_same_task = (_number(MPICH.rank), _number(MPICH.size)) == (_number(SRUN.rank), _number(SRUN.size))
    return is_same_task and MPICH.local_rank not in os.environ


def _was_typed_in_sruns_shell() -> bool:
    """``srun --pty bash`` gives task 0 a terminal. What is typed there, no other task runs.

    An srun that is typed there passes SLURM_PTY_PORT on to its tasks, but they have no terminal.
    """
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or _number(SRUN.rank) != 0 or task == os.getpid():
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    except OSError:
        return True


def _meeting_place_of_step() -> tuple[str, int]:
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    return first_host, _port_of(100 * int(os.environ["SLURM_JOB_ID"]) + (_number("SLURM_STEP_ID") or 0))


def _port_of(job: int) -> int:
    """Jobs that share a host need different ports, below the range that the kernel hands out."""
    return 20000 + job % 9973


def _tasks_on_this_node() -> int | None:
    """From a list such as "2(x3),1"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(SRUN.local_size, ""))
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID") or 0
    return by_node[node] if node < len(by_node) else None


def _number(name: str) -> int | None:
    return int(text) if (text := os.environ.get(name)) else None
