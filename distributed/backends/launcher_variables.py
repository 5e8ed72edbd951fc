"""What launchers tell a process through its environment, and whether that was meant for this process."""

import json
import os
from typing import NamedTuple

_CLAIM = "INSTEP_RANK_PROCESS"


class Variables(NamedTuple):
    """The names that one launcher sets. Those in ``job`` tell one of its jobs from another."""

    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]

    def are_for_this_process(self) -> bool:
        """They are set, and not merely inherited from a rank that started this process."""
        pid, claimed = json.loads(os.environ.get(_CLAIM, "[null, {}]"))
        is_inherited = pid != os.getpid() and claimed.get(self.rank) == self._identity()
        return self.rank in os.environ and not is_inherited

    def _identity(self) -> list[str | None]:
        return [os.environ.get(name) for name in (self.rank, self.size, *self.job)]


TORCHRUN = Variables(
    "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE")
)
HOROVODRUN = Variables(
    "HOROVOD_RANK",
    "HOROVOD_SIZE",
    "HOROVOD_LOCAL_RANK",
    "HOROVOD_LOCAL_SIZE",
    ("HOROVOD_GLOO_RENDEZVOUS_PORT",),
)
OPEN_MPI = Variables(
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
# Intel MPI's too.
MPICH = Variables(
    "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", ("PMI_JOBID", "I_MPI_HYDRA_UUID")
)
# A batch script has SLURM_NTASKS too. Only the tasks of srun are in a step.
SRUN = Variables(
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "SLURM_STEP_TASKS_PER_NODE",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)


def claim_for_this_process() -> None:
    """This process has become the rank, so none that it starts is. Until then it may be only a wrapper."""
    present = (each for each in (TORCHRUN, HOROVODRUN, OPEN_MPI, MPICH, SRUN) if each.rank in os.environ)
    if claimed := {each.rank: each._identity() for each in present}:
        os.environ[_CLAIM] = json.dumps([os.getpid(), claimed])
