"""A wait to join the job is reported. It has a deadline unless it may be a rank that is slow to start."""

import time

import pytest

from host_jobs import SCRIPTS, STORE_PORT, assert_all_succeed

pytestmark = [pytest.mark.hosts, pytest.mark.slow]

COMMAND = [SCRIPTS / "meet.py", "launch"]
DEADLINE, LATE = 6, 5
REPORT = r"instep: rank {} has been waiting for (\d+) s to join the job\. (.*)\n"


def report_before_giving_up(task, rank):
    """The report tells when the wait began, however slow the start was."""
    seconds, holdup = task.wait_for(REPORT.format(rank)).groups()
    began = time.monotonic() - int(seconds)
    task.wait_for(r"DeadlineError: ", DEADLINE + LATE)
    assert DEADLINE - 2 <= time.monotonic() - began <= DEADLINE + LATE
    assert task.status(15) == 1
    return holdup


def test_a_late_host_is_named_and_waited_for(make_hosts, start):
    first, second = make_hosts(2)
    tasks = start.by_hand([first], COMMAND, size=2, INSTEP_TIMEOUT=DEADLINE)
    assert "rank 1" in tasks[0].wait_for(REPORT.format(0))[2]
    tasks[0].wait_for(rf"waiting for ([{DEADLINE}-9]|\d\d+) s")
    tasks += start.by_hand([second], COMMAND, size=2)
    assert_all_succeed(tasks)


def test_the_watchdog_can_end_the_wait_for_a_host(make_hosts, start):
    (task,) = start.by_hand(make_hosts(1), COMMAND, size=2, INSTEP_TIMEOUT=DEADLINE, INSTEP_WATCHDOG="end")
    assert "rank 1" in report_before_giving_up(task, 0)


@pytest.mark.parametrize("store", ["cut off", "frozen"])
@pytest.mark.parametrize(
    "environ",
    # torchrun's store is there before its workers are, so it cannot merely be late.
    [{"INSTEP_WATCHDOG": "end"}, {"TORCHELASTIC_USE_AGENT_STORE": "True"}],
    ids=["rank-0s", "torchruns"],
)
def test_the_store_is_out_of_reach(make_hosts, start, store, environ):
    first, second = make_hosts(2)
    if store == "cut off":
        first.cut_off()
    else:
        # The kernel accepts connections for a frozen server, and nothing ever answers.
        listen = f"import signal, socket; server = socket.create_server(('', {STORE_PORT}))"
        start.python(first, ["-c", f"{listen}; print('up'); signal.pause()"]).wait_for("^up$")
    (task,) = start.by_hand([second], COMMAND, size=2, INSTEP_TIMEOUT=DEADLINE, **environ)
    assert f"store at host0:{STORE_PORT}" in report_before_giving_up(task, 1)
