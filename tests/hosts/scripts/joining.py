"""The ways in which a script becomes a rank."""

import os

import torch.distributed as dist

from instep.distributed import launch

WAYS = ("launch", "gloo", "gloo-on-eth1", "not-gloo")


def run_as_rank(way, function):
    if way == "launch":
        launch(function, backend="gloo")
        return
    if way == "gloo":
        dist.init_process_group("gloo")
    elif way == "gloo-on-eth1":
        # Afterwards only the group itself knows which interface works.
        os.environ["GLOO_SOCKET_IFNAME"] = "eth1"
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
    else:
        # Like NCCL, it has a store and no Gloo in it.
        dist.Backend.register_backend("other", _backend_that_does_nothing, devices=["cpu"])
        dist.init_process_group("other")
    function()
    dist.destroy_process_group()


def _backend_that_does_nothing(store, rank, size, timeout):
    from torch._C._distributed_c10d import FakeProcessGroup

    return FakeProcessGroup._create_internal(rank, size)
