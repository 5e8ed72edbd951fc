"""Every deadline holds when a host is cut off or the store is frozen, and a job that can go on does."""

import os
import re
import signal
import time

import pytest

from host_jobs import SCRIPTS, assert_all_succeed, assert_no_alarm, wait_until

pytestmark = [pytest.mark.hosts, pytest.mark.slow]

MEET = SCRIPTS / "meet.py"
DEADLINE = 6
# What an error may take beyond the deadline, and what the process may then take to end.
LATE, ENDING = 5, 15


@pytest.fixture
def fault(tmp_path):
    return Fault(tmp_path / "go-on")


class Fault:
    """Holds the ranks between their two meetings while the test breaks something."""

    def __init__(self, signal_file):
        self._file = signal_file

    def command(self, way, then="exchange", *more):
        return [MEET, way, f"--then={then}", f"--when={self._file}", f"--deadline={DEADLINE}", *more]

    def happens(self, tasks, action):
        """Returns the ranks' process ids."""
        pids = [int(task.wait_for(r"^rank \d got \d+ in process (\d+)\n")[1]) for task in tasks]
        action()
        self._file.touch()
        return pids


def freeze(task):
    return lambda: os.kill(task.process.pid, signal.SIGSTOP)


def assert_gives_up_in_time(task):
    error, seconds = task.wait_for(r"^(\w+) after (\S+) s\n", DEADLINE + LATE + ENDING).groups()
    assert error in ("DeadlineError", "RankLostError")
    assert DEADLINE - 1 <= float(seconds) <= DEADLINE + LATE


def assert_reports_alone(task, rank):
    report = re.search(
        rf"instep: rank {rank} has been waiting for \d+ s\.((?s:.*?))(Traceback|\Z)", task.output
    )
    assert report, f"rank {rank} did not report"
    assert re.search(r"meet\.py:\d+ in \w+", report[1])
    assert "store" in report[1]


@pytest.mark.parametrize(
    ("way", "lost"),
    [("launch", 0), ("launch", 1), ("gloo", 1)],
    ids=["with-the-store-launch", "another-launch", "another-gloo"],
)
def test_a_host_is_cut_off(make_hosts, start, fault, way, lost):
    hosts = make_hosts(3)
    tasks = start.by_hand(hosts, fault.command(way))
    fault.happens(tasks, hosts[lost].cut_off)

    for task in tasks:
        assert_gives_up_in_time(task)
        assert task.status(ENDING) == 1
    without_store, with_store = ([1], [0, 2]) if lost else ([1, 2], [0])
    for rank in without_store:
        assert_reports_alone(tasks[rank], rank)
    reports = "".join(tasks[rank].output for rank in with_store)
    # One for the whole job at the warning time, and perhaps one at the deadline.
    assert reports.count("instep: ranks have been waiting for") in (1, 2)
    silent = set(re.findall(r"(ranks? \d[-, \d]*?)\s+(?:is|are) not answering", reports))
    assert silent == {"rank 1" if lost else "ranks 1, 2"}


def test_the_store_is_cut_off_before_the_first_exchange(make_hosts, start, fault):
    hosts = make_hosts(2)
    tasks = start.by_hand(hosts, fault.command("gloo", "exchange", "--first=collective"))
    fault.happens(tasks, hosts[0].cut_off)

    for task in tasks:
        assert_gives_up_in_time(task)
        assert task.status(ENDING) == 1


@pytest.mark.parametrize("way", ["launch", "gloo"])
def test_the_rank_that_holds_the_store_is_frozen(make_hosts, start, fault, way):
    first, second = tasks = start.by_hand(make_hosts(2), fault.command(way))
    fault.happens(tasks, freeze(first))

    assert_gives_up_in_time(second)
    assert second.status(ENDING) == 1
    assert_reports_alone(second, 1)


def test_the_agent_that_holds_the_store_is_frozen_and_a_rank_is_stuck(make_hosts, start, fault):
    first, second = agents = start.torchrun(make_hosts(2), fault.command("launch", "exchange", "--absent=0"))
    fault.happens(agents, freeze(first))

    assert_gives_up_in_time(second)
    assert_reports_alone(second, 1)
    # torchrun says this once its worker has ended.
    second.wait_for(r"failed \(exitcode: 1\)", ENDING)


def test_a_frozen_store_does_not_hold_up_ranks_that_are_in_step(make_hosts, start, fault):
    first, _ = agents = start.torchrun(make_hosts(2), fault.command("launch"))
    workers = fault.happens(agents, freeze(first))

    def are_running():
        return any(worker in agent.host.processes() for agent in agents for worker in workers)

    for agent in agents:
        agent.wait_for("^then it got 3$", ENDING)
    wait_until(lambda: not are_running(), "the workers to end", ENDING)
    os.kill(first.process.pid, signal.SIGCONT)
    assert_all_succeed(agents)
    assert_no_alarm(agents)


def test_the_watchdog_can_end_a_collective_of_the_users_with_no_store(make_hosts, start, fault):
    hosts = make_hosts(2)
    tasks = start.by_hand(hosts, fault.command("gloo", "collective"), INSTEP_WATCHDOG="end")
    fault.happens(tasks, hosts[0].cut_off)
    began = time.monotonic()

    assert [task.status(DEADLINE + LATE + ENDING) for task in tasks] == [1, 1]
    assert DEADLINE - 1 <= time.monotonic() - began <= DEADLINE + 2 * LATE
    assert_reports_alone(tasks[1], 1)


def test_a_collective_of_the_users_outlasts_a_partition(make_hosts, start, fault):
    hosts = make_hosts(2)
    first, second = tasks = start.by_hand(hosts, fault.command("launch", "collective"))
    fault.happens(tasks, hosts[1].cut_off)
    began = time.monotonic()

    first.wait_for(r"rank 1\s+is not answering", DEADLINE + ENDING)
    second.wait_for("instep: rank 1 has been waiting", DEADLINE + ENDING)
    # The partition must last beyond the deadline, which is not meant for this wait.
    time.sleep(max(0, began + DEADLINE + 2 - time.monotonic()))
    hosts[1].heal()
    for task in tasks:
        task.wait_for("^then it got 3$")
    assert_all_succeed(tasks)
