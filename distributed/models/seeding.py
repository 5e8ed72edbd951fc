"""A random stream for each rank, all from one seed."""

import os
import random
import socket
import warnings

import numpy as np
import torch

from ..discovery import running_backend
from ..group import Group


def seed_ranks(seed: int, group: Group) -> None:
    # By its rank in the whole job, or the first ranks of two groups would draw the same numbers.
    backend = running_backend() or group._channel.backend
    # The host's three generators are of one kind, so each needs a seed of its own.
    of_torch, of_numpy, of_python, of_device = map(
        int, np.random.SeedSequence([seed, backend.rank]).generate_state(4)
    )
    if not backend.shares_process:
        torch.manual_seed(of_torch)
        np.random.seed(of_numpy)
        random.seed(of_python)
    else:
        # One thread seeds for its process, while the others wait and so draw nothing.
        process = f"{socket.gethostname()} {os.getpid()}"
        if group._channel.gather("parallelize(seed)", process).index(process) == group.rank:
            # torch.manual_seed would also reach the other threads' devices.
            torch.default_generator.manual_seed(of_torch)
            np.random.seed(of_numpy)
            random.seed(of_python)
        group._channel.gather("parallelize(seed)")
        if backend.device.type == "cpu" and backend.size > 1:
            warnings.warn(
                "These ranks are threads that share the host's generators, so their draws differ but do not "
                'repeat from the seed. Use backend="gloo", or give each rank a torch.Generator of its own.',
                stacklevel=3,
            )
    backend.seed_device(of_device)
