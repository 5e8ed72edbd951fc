"""Jobs that Horovod's own launchers started."""

import os
import sys
import time

import pytest

from instep.distributed import parallelize, world

from helpers import error_of, run_python
from lines import line, sgd, step, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.ranks(backends=["horovod"], min_size=3)]

JOB = """
import sys
import horovod, horovod.torch as hvd, torch
from instep.distributed import launch
from instep.metrics import MeanAbsoluteError

def mean_rank(group=None):
    metric = MeanAbsoluteError(group=group)
    metric.update(([0.0], [float(hvd.rank())]))
    return metric.compute()

def with_process_set():
    pair = hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[pair])
    results = mean_rank(), mean_rank(pair) if pair.included() else None
    return *results, hvd.allreduce(torch.ones(()), op=hvd.Sum, name="own").item()

if __name__ == "__main__" and sys.argv[1] == "launch":
    print(launch(mean_rank))
elif __name__ == "__main__":
    loopback = {"hosts": "127.0.0.1:3", "use_gloo": True, "network_interfaces": ["lo"]}
    print(horovod.run(with_process_set, num_proc=3, **loopback))
"""


def test_launch_joins_horovodrun(ranks, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    hosts = ["--gloo", "-np", "2", "-H", "127.0.0.1:2", "--network-interface", "lo"]
    command = ["-c", "from horovod.runner.launch import run_commandline; run_commandline()", *hosts]
    assert run_python(*command, sys.executable, tmp_path / "job.py", "launch").count("[0.5, 0.5]") == 2


def test_process_sets_under_horovod_run(ranks, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert "[(1.0, None, 3.0), (1.0, 1.5, 3.0), (1.0, 1.5, 3.0)]" in run_python(tmp_path / "job.py", "run")


def test_an_elastic_job_goes_on_with_one_rank_fewer(ranks):
    def job():
        import horovod.torch as hvd
        from horovod.common import elastic

        model = line(1.0)
        model, optimizer = parallelize(model, sgd(model))
        state, first, seen = elastic.ObjectState(lambda value, **_: value, hvd.rank), world(), []
        state.register_reset_callbacks([lambda: seen.append("reset")])

        def restart():
            hvd.shutdown()
            os.environ.update(HOROVOD_SIZE="2", HOROVOD_LOCAL_SIZE="2")
            hvd.init()

        def train(state):
            world().barrier()
            if world().rank == 2:
                hvd.shutdown()
                return
            # Long enough for the wait to read the board, where the first attempt has left its texts.
            time.sleep(1.5 * world().rank)
            seen.append(world().all_gather(world().rank))
            step(model, optimizer)

        # As hvd.elastic.run does, whose own restart asks an elastic launcher for the new ranks.
        elastic.run_fn(train, restart)(state)
        return seen, weights_of(model), error_of(first.barrier)

    for seen, weights, stale in ranks.run(job)[:2]:
        assert seen == ["reset", [0, 1]]
        assert weights == [1.0 - 4.0]
        assert stale.startswith("OutOfStepError")
