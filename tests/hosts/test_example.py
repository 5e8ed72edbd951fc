"""The example, unchanged, gives on two hosts what it gives on one."""

import pytest
import torch

from event_files import scalars
from host_jobs import ROOT, Launchers, assert_all_succeed, assert_no_alarm
from hosts import Network

pytestmark = [pytest.mark.hosts, pytest.mark.slow]

EXAMPLE = [ROOT / "examples" / "train.py", "digits"]
STEPS_PER_EPOCH = 28


def result_in(folder):
    """The files' names, of which the best have their scores in them, and the last weights."""
    last = torch.load(folder / f"latest_checkpoint_{3 * STEPS_PER_EPOCH}.pt")["model"]
    names = sorted(path.name for path in folder.glob("*.pt"))
    return names, {name: tensor.tolist() for name, tensor in last.items()}


@pytest.fixture(scope="module")
def on_one_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-host")
    with Network(1) as network:
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *EXAMPLE, folder / "run", 3]
        task = Launchers(folder).python(network.hosts[0], command)
        assert task.status() == 0, task.output
    return result_in(folder / "run")


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_with_a_shared_folder(make_hosts, start, tmp_path, on_one_host, launcher):
    assert_all_succeed(getattr(start, launcher)(make_hosts(2), [*EXAMPLE, tmp_path, 3]))
    assert result_in(tmp_path) == on_one_host
    assert len(list(tmp_path.glob("events.out.*"))) == 1
    assert_no_alarm(start.tasks)


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_with_no_shared_folder_it_resumes_from_the_first_host(
    make_hosts, start, tmp_path, on_one_host, launcher
):
    first, second = hosts = make_hosts(2, private_folder=tmp_path)
    assert_all_succeed(getattr(start, launcher)(hosts, [*EXAMPLE, tmp_path, 1]))
    (events,) = first.private_folder.glob("events.out.*")
    events.unlink()

    assert_all_succeed(getattr(start, launcher)(hosts, [*EXAMPLE, tmp_path, 3]))
    assert result_in(first.private_folder) == on_one_host
    # A run that started afresh would end with the same weights.
    assert min(step for step, _ in scalars(first.private_folder)["training/loss"]) > STEPS_PER_EPOCH
    assert [path for path in second.private_folder.rglob("*") if path.is_file()] == []
    assert_no_alarm(start.tasks)
