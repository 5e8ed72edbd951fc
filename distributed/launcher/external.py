"""Recognises the launcher that started this process, if any did."""

import os
import re


def outer_launcher() -> str | None:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        return "torchrun"
    if "HOROVOD_RANK" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return "horovodrun"
    # A batch script has SLURM_NTASKS too. Only the tasks of srun are in a step.
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "srun"
    return None


def torch_environ_under_srun() -> dict[str, str]:
    """The variables that torchrun would have set. The user's own address and port are kept."""
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ["SLURM_STEP_NODELIST"]).split(",")[0]
    step = 100 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_STEP_ID", 0))
    return {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "WORLD_SIZE": os.environ["SLURM_STEP_NUM_TASKS"],
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", first_host),
        # Jobs that share a node need different ports, below the range that the kernel hands out.
        "MASTER_PORT": os.environ.get("MASTER_PORT", str(20000 + step % 9973)),
    }
