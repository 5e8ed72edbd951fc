"""Process groups that the user made."""

import pytest
import torch.distributed as dist

from instep.distributed import world
from instep.metrics import MeanAbsoluteError

from helpers import error_of, free_port, run_python

pytestmark = pytest.mark.ranks(backends=["gloo", "nccl"], min_size=2)


def mean_rank(group=None):
    metric = MeanAbsoluteError(group=group)
    metric.update(([0.0], [float(dist.get_rank())]))
    return metric.compute()


@pytest.mark.ranks(min_size=3)
def test_a_subgroup_merges_only_its_members(ranks):
    def job():
        subgroup = dist.new_group([1, 2])
        own = error_of(mean_rank, subgroup) if world().rank == 0 else mean_rank(subgroup)
        dist.barrier(dist.new_group())
        assert mean_rank() == (world().size - 1) / 2
        return own

    outsider, *members = ranks.run(job)
    assert members[:2] == [1.5, 1.5]
    assert "Rank 0 is not a member" in outsider


def test_a_metric_follows_a_process_group_that_is_made_again(new_workers, ranks):
    def job(port):
        rank, size, backend, stale = world().rank, world().size, world().backend, world()
        metric = MeanAbsoluteError()
        metric.update(([0.0], [float(rank)]))
        results = [metric.compute()]
        for attempt in range(2):
            dist.destroy_process_group()
            results.append(world().size)
            if attempt == 0:
                store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0)
            dist.init_process_group(
                backend, store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=size
            )
            results.append(metric.compute())
        dist.barrier()
        return results, error_of(stale.barrier)

    mean = (ranks.size - 1) / 2
    with pytest.warns(UserWarning, match="has not joined"):
        by_rank = ranks.run(job, free_port())
    for results, stale in by_rank:
        assert results == [mean, 1, mean, 1, mean]
        assert "process group was destroyed" in stale


@pytest.mark.slow
def test_processes_with_no_launcher_name_the_dead_rank_and_exit(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os, time, torch.distributed as dist
from instep.distributed import world, RankLostError

rank = 1 if os.fork() == 0 else 2 if os.fork() == 0 else 0
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=rank, world_size=3)
world().barrier()
if rank == 1:
    time.sleep(0.2)
    os._exit(1)
try:
    world().all_gather(rank)
except RankLostError as error:
    print(f"{{error}}\\n", end="")
""")
    output = run_python(tmp_path / "job.py")
    assert output.count("Lost contact with rank 1 ") == output.count("ranks 0, 2: all_gather") == 2


@pytest.mark.slow
def test_a_process_exits_with_an_exchange_still_pending(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os, torch.distributed as dist
from instep.distributed import world, DeadlineError

child = os.fork()
dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=int(child == 0), world_size=2)
world().barrier()
if child:
    print(os.waitpid(child, 0)[1])
else:
    os.environ["INSTEP_TIMEOUT"] = "0.5"
    try:
        world().barrier()
    except DeadlineError:
        print("gave up", flush=True)
""")
    assert run_python(tmp_path / "job.py") == "gave up\n0\n"


def test_something_that_is_no_group_is_named():
    with pytest.raises(TypeError, match=r"group must be a Group.*got \[0, 1\]"):
        MeanAbsoluteError(group=[0, 1]).compute()
