"""torchrun restarts the workers, and they resume with no sample lost.

An epoch has 8 steps, and every third step is saved.
"""

import json
import os
import signal
from collections import defaultdict
from itertools import chain, islice, repeat

import pytest

from instep.distributed import train_loader

from host_jobs import SCRIPTS, Launchers, assert_all_succeed, wait_until
from hosts import Network

pytestmark = [pytest.mark.hosts, pytest.mark.slow]

SCRIPT = SCRIPTS / "resume.py"
# Otherwise torchrun keeps one store through all restarts. It has the addresses of dead workers in it,
# which only launch avoids, and a new host's agent is not told where it is, unless rank 0 has moved.
NEW_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}


def weights_of(tasks):
    assert_all_succeed(tasks)
    (weights,) = {task.wait_for(rf"^rank \d of {len(tasks)} ends with (\w+)")[1] for task in tasks}
    return weights


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with Network(2) as network:
        return weights_of(Launchers(folder).by_hand(network.hosts, [SCRIPT, "launch", folder]))


def steps_of_each_start(folder):
    """Checks that each step took just the samples that it takes in one process."""
    starts = defaultdict(lambda: defaultdict(list))
    for path in folder.glob("*.steps"):
        for started, step, samples in map(json.loads, path.read_text().splitlines()):
            starts[started][step] += samples
    batches = chain.from_iterable(repeat(train_loader(range(48), batch_size=6)))
    right = [sorted(batch.tolist()) for batch in islice(batches, max(map(max, starts.values())))]
    for steps in starts.values():
        for step, samples in steps.items():
            assert sorted(samples) == right[step - 1], f"step {step}"
    return [sorted(starts[started]) for started in sorted(starts)]


def span(first, last):
    return list(range(first, last + 1))


def wait_for_pause(agents, folder, step):
    """Returns the workers' process ids. Later workers will not pause at that step."""
    workers = [int(agent.wait_for(rf"^paused at {step} in process (\d+)\n")[1]) for agent in agents]
    (folder / f"pause-at-{step}").unlink()
    return workers


@pytest.mark.parametrize(
    ("launcher", "way", "environ"),
    [("elastic", "launch", {}), ("torchrun", "launch", {}), ("elastic", "gloo", NEW_STORE)],
    ids=["launch", "launch-with-fixed-ranks", "gloo"],
)
def test_a_killed_worker_is_restarted(make_hosts, start, tmp_path, undisturbed, launcher, way, environ):
    pauses = {5: 1, 14: 0}
    for step in pauses:
        (tmp_path / f"pause-at-{step}").touch()
    agents = getattr(start, launcher)(make_hosts(2), ["--max-restarts=3", SCRIPT, way, tmp_path], **environ)
    for step, victim in pauses.items():
        os.kill(wait_for_pause(agents, tmp_path, step)[victim], signal.SIGKILL)

    assert weights_of(agents) == undisturbed
    assert steps_of_each_start(tmp_path) == [span(1, 5), span(4, 14), span(13, 24)]


@pytest.mark.parametrize(
    ("way", "lost", "environ"),
    [("launch", 0, {}), ("gloo", 1, NEW_STORE)],
    ids=["launch-first", "gloo-second"],
)
def test_a_lost_host_is_replaced(make_hosts, start, tmp_path, undisturbed, way, lost, environ):
    *hosts, spare = make_hosts(3)
    command, meet_at = [SCRIPT, way, tmp_path], hosts[1 - lost].name
    (tmp_path / "pause-at-11").touch()
    agents = start.elastic(hosts, command, meet_at=meet_at, **environ)
    wait_for_pause(agents, tmp_path, 11)
    # As in a power cut, the other host is not told that the connections have closed.
    hosts[lost].cut_off()
    hosts[lost].kill()
    agents[lost : lost + 1] = start.elastic([spare], command, meet_at=meet_at, **environ)

    assert weights_of(agents) == undisturbed
    assert steps_of_each_start(tmp_path) == [span(1, 11), span(10, 24)]


def test_growing_from_two_hosts_to_three(make_hosts, start, tmp_path):
    *hosts, third = make_hosts(3)
    command = [SCRIPT, "launch", tmp_path]
    (tmp_path / "pause-at-11").touch()
    agents = start.elastic(hosts, command, nodes="2:3", **NEW_STORE)
    wait_for_pause(agents, tmp_path, 11)
    agents += start.elastic([third], command, nodes="2:3", **NEW_STORE)

    weights_of(agents)
    assert steps_of_each_start(tmp_path) == [span(1, 11), span(10, 24)]


def test_growing_under_preemption_repeats_no_step(make_hosts, start, tmp_path):
    *hosts, third = make_hosts(3)
    command = [SCRIPT, "gloo", tmp_path, "--until-size=3"]
    agents = start.elastic(hosts, command, nodes="2:3", **NEW_STORE)
    wait_until(lambda: list(tmp_path.glob("checkpoints/*.pt")), "a checkpoint")
    agents += start.elastic([third], command, nodes="2:3", **NEW_STORE)

    weights_of(agents)
    on_two, on_three = steps_of_each_start(tmp_path)
    assert on_two + on_three == span(1, on_three[-1])
