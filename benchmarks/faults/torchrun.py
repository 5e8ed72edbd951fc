"""Runs the job under several torchrun agents: two on 127.0.0.1, or one on each of several hosts."""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import journal
import rank
from injection import CUT_FILE

from instep.distributed.backends.base import loopback_interface

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "support"))
import hosts

why_no_hosts = hosts.why_not


def on_one_host(size, order, environ, seconds):
    """The first agent has all ranks but one. Returns the agents' output if one failed."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agents = []
    for node, ranks in enumerate([size - 1, 1]):
        options = ["--nnodes=2", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
        if order.after_restart:
            options += ["--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
            options += [f"--rdzv-conf=is_host={int(node == 0)}"]
        else:
            options += [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        agents.append((subprocess.Popen, options))
    return _run(agents, order, environ | {"GLOO_SOCKET_IFNAME": loopback_interface()}, seconds)


def on_hosts(size, order, environ, seconds):
    """Each rank has a host of its own, and the store is on the first."""
    with hosts.Network(size) as network:
        options = [f"--nnodes={size}", f"--master-addr={network.hosts[0].name}"]
        agents = [(host.start, [*options, f"--node-rank={host.index}"]) for host in network.hosts]

        def cut_when_asked():
            if journal.read(order.folder, "fault") and not (order.folder / CUT_FILE).exists():
                network.hosts[order.trial.rank].cut_off()
                (order.folder / CUT_FILE).touch()

        failure = _run(agents, order, environ, seconds, cut_when_asked)
        # Closing the network ends them, which would hide them from the check.
        journal.Journal(order.folder, 0).write(
            "survivors", pids=[pid for host in network.hosts for pid in host.processes()]
        )
        return failure


def _run(agents, order, environ, seconds, meanwhile=lambda: None):
    (order.folder / "order").write_bytes(pickle.dumps(order))
    command = [sys.executable, "-m", "torch.distributed.run", f"--log-dir={order.folder / 'torchrun'}"]
    # One thread for each rank, as `launch` gives: the model's outputs change with the number.
    environ = {"OMP_NUM_THREADS": "1", **os.environ} | environ
    logs, running = [order.folder / f"torchrun-{node}.log" for node in range(len(agents))], []
    with ExitStack() as stack:
        for (start, options), log in zip(agents, logs, strict=True):
            own = [*command, *options, rank.__file__, order.folder / "order"]
            with log.open("w") as output:
                running.append(start(own, env=environ, stdout=output, stderr=output))
            stack.callback(running[-1].wait)
            stack.callback(running[-1].kill)
        end = time.monotonic() + seconds
        while any(agent.poll() is None for agent in running):
            if time.monotonic() > end:
                raise TimeoutError
            meanwhile()
            time.sleep(0.1)
    return "".join(log.read_text() for log in logs) if any(agent.returncode for agent in running) else None
