"""Jobs that `launch` did not start: their store, their start and their exit."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress

import pytest

from helpers import free_port, run_python, wait_for
from watching import squeeze

pytestmark = [pytest.mark.slow, pytest.mark.gloo]

# The ranks are forks, so that they start together and the imports are done once.
PROLOGUE = """
import os, pathlib, signal, sys, time
import torch, torch.distributed as dist
from instep.distributed import *
from instep.distributed import settings

settings._WARNING_SECONDS = 1.0
size, port = int(os.environ["WORLD_SIZE"]), int(os.environ["MASTER_PORT"])
children = []
for rank in range(size):
    if (pid := os.fork()) == 0:
        break
    children.append(pid)
else:
    print("statuses", [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in children])
    sys.exit()
os.environ["RANK"] = str(rank)

def say(*values):
    print(" ".join(map(str, values)) + "\\n", end="", flush=True)

def until(count):
    while pathlib.Path("stderr").read_text().count("instep: ") < count:
        time.sleep(0.05)

def signal_store(number):
    os.kill(int(os.environ["STORE_PID"]), number)
"""
STORE = """
import pathlib, sys, time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True)
pathlib.Path("ready").touch()
time.sleep(600)
"""


class Jobs:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._environ = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start_store(self):
        """In a process of its own, as under torchrun."""
        store = self._start("-c", STORE, self._environ["MASTER_PORT"])
        wait_for(self._folder / "ready")
        self._environ |= {"STORE_PID": str(store.pid), "TORCHELASTIC_USE_AGENT_STORE": "True"}

    def run(self, code, size=2, **environ):
        """Returns what was printed, and what went to standard error."""
        (self._folder / "job.py").write_text(PROLOGUE + textwrap.dedent(code))
        environ = os.environ | self._environ | {"WORLD_SIZE": str(size)} | environ
        with (self._folder / "stderr").open("w") as errors:
            job = self._start("job.py", env=environ, stdout=subprocess.PIPE, stderr=errors, text=True)
        return squeeze(job.communicate(timeout=60)[0]), squeeze((self._folder / "stderr").read_text())

    def _start(self, *arguments, **options):
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=self._folder, start_new_session=True, **options
        )
        self._stack.callback(_end, process)
        return process


def _end(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def jobs(tmp_path):
    with ExitStack() as stack:
        yield Jobs(tmp_path, stack)


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_may_go_on_alone_after_the_others_have_exited(jobs, first):
    """Rank 0 takes the store with it."""
    code = f"""
        dist.init_process_group("gloo")
        world().barrier()
        time.sleep(0 if rank == {first} else 5)
    """
    assert jobs.run(code) == ("statuses [0, 0]\n", "")


@pytest.mark.parametrize("is_in_a_call", [False, True])
def test_only_a_subgroup_uses_instep_and_the_stores_rank_exits(jobs, is_in_a_call):
    """Rank 0 offers no lifeline, so its exit can meet a call of the store. torch then warns by itself."""
    code = f"""
        from instep.distributed.discovery import resolve
        dist.init_process_group("gloo")
        pair = dist.new_group([1, 2])
        if rank:
            resolve(pair).barrier()
        dist.barrier()
        time.sleep(0.5)
        if rank == 1 and {is_in_a_call}:
            os.kill(children[0], signal.SIGSTOP)
            time.sleep(0.5)
            os.kill(children[0], signal.SIGKILL)
        time.sleep(4 if rank or {is_in_a_call} else 0)
    """
    output, errors = jobs.run(code, size=3)
    assert output == f"statuses [{-signal.SIGKILL if is_in_a_call else 0}, 0, 0]\n"
    assert "instep: " not in errors


def test_an_exit_while_the_watchdog_is_busy_is_clean(jobs):
    code = """
        settings._WARNING_SECONDS = 0.001
        from instep.distributed.exchange.watchdog import thread
        thread._SHORTEST_TICK_SECONDS = 0
        dist.init_process_group("gloo")
        world().barrier()
        time.sleep(0.3)
    """
    output, errors = jobs.run(code, size=4)
    assert output == "statuses [0, 0, 0, 0]\n", errors


def test_a_destroyed_groups_file_is_removed_so_that_its_path_serves_again(jobs):
    code = """
        for attempt in range(3):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=size)
            world().barrier()
            dist.destroy_process_group()
            while os.path.exists("store") and not os.path.exists(f"removed {attempt}"):
                time.sleep(0.05)
            pathlib.Path(f"removed {attempt}").touch()
    """
    assert jobs.run(code) == ("statuses [0, 0]\n", "")


def test_a_circle_ends_processes_that_have_no_launcher(jobs):
    code = """
        dist.init_process_group("gloo")
        world().barrier()
        dist.barrier([dist.new_group(), dist.new_group()][rank])
    """
    output, errors = jobs.run(code)
    assert output == "statuses [1, 1]\n"
    assert re.search(r"ranks 0, 1 \| wait in barrier \| job.py:\d+ in <module>\n.*can never end", errors)


@pytest.mark.parametrize("is_connected", [True, False])
def test_the_deadline_holds_when_the_store_is_frozen(jobs, is_connected):
    code = f"""
        dist.init_process_group("gloo")
        if {is_connected}:
            world().barrier()
        dist.barrier()
        os.environ["INSTEP_TIMEOUT"] = "5"
        if rank == 1:
            while not os.path.exists("done"):
                time.sleep(0.1)
        else:
            time.sleep(0.5)
            signal_store(signal.SIGSTOP)
            start = time.monotonic()
            try:
                world().barrier()
            except DeadlineError as error:
                say("in time", time.monotonic() - start < 12, error)
            pathlib.Path("done").touch()
    """
    jobs.start_store()
    output, errors = jobs.run(code)
    assert "in time True Waited 5 s for rank 1." in output
    assert "the job's store does not answer" in output
    assert output.endswith("statuses [0, 0]\n")
    assert re.search(
        r"instep: rank 0 has been waiting for \d s.\n  rank 0 \| waits in barrier \| job.py", errors
    )


def test_without_the_store_each_rank_prints_its_own_line_and_the_job_can_be_ended(jobs):
    code = """
        dist.init_process_group("gloo")
        world().barrier()
        os.environ["INSTEP_TIMEOUT"] = "6"
        if rank == 1:
            time.sleep(0.5)
            signal_store(signal.SIGSTOP)
            while "rank 0 exits" not in pathlib.Path("stderr").read_text():
                time.sleep(0.1)
        else:
            time.sleep(1)
            dist.all_reduce(torch.ones(1))
    """
    jobs.start_store()
    output, errors = jobs.run(code, INSTEP_WATCHDOG="end")
    assert output == "statuses [1, 0]\n"
    assert re.search(r"rank 0 \| waits in all_reduce \| job.py:\d+", errors)
    assert re.search(r"rank 1 \| is in no collective \| job.py:\d+", errors)


@pytest.mark.parametrize(
    ("late", "has_store", "text"),
    [
        (2, False, "Missing: rank 2."),
        (0, True, "Missing: rank 0."),
        (0, False, "Missing: rank 0, or else its store"),
    ],
)
def test_a_long_start_is_reported_and_waited_for(jobs, late, has_store, text):
    code = f"""
        if rank == {late}:
            until(4 if {late} == 0 else 3)
        os.environ["INSTEP_TIMEOUT"] = "2"
        def job():
            del os.environ["INSTEP_TIMEOUT"]
            return world().size
        say(launch(job, backend="gloo"))
    """
    if has_store:
        jobs.start_store()
    output, errors = jobs.run(code, size=3)
    assert output == "[3, 3, 3]\n" * 3 + "statuses [0, 0, 0]\n"
    assert re.search(rf"instep: rank \d has been waiting for \d s to join the job. {text}", errors)


def test_joining_has_a_deadline_when_the_store_is_frozen(jobs):
    jobs.start_store()
    output, errors = jobs.run(
        'signal_store(signal.SIGSTOP); launch(print, backend="gloo")', INSTEP_TIMEOUT="2"
    )
    assert output == "statuses [1, 1]\n"
    assert re.search(
        r"DeadlineError: Rank 1 has been waiting .* store at 127.0.0.1:\d+ does not answer", errors
    )


def test_the_group_that_launch_makes_has_the_longer_timeout(jobs):
    code = """
        def job():
            return dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.total_seconds()
        say(launch(job, backend="gloo"))
    """
    assert jobs.run(code, size=1, INSTEP_TIMEOUT="5000")[0].startswith("[5000.0]")
    assert jobs.run(code, size=1, INSTEP_TIMEOUT="50")[0].startswith("[1800.0]")


def test_attempts_on_one_store_do_not_meet_each_others_keys(jobs):
    """Each of torchrun's agents counts the restarts by itself."""
    code = """
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank * int(os.environ["ATTEMPT"]))
        def job():
            if os.environ["ATTEMPT"] == "0" and rank == 1:
                raise ValueError("of the first attempt")
            time.sleep(rank)
            return world().all_reduce(1)
        say(launch(job, backend="gloo"))
    """
    jobs.start_store()
    assert jobs.run(code, ATTEMPT="0")[0] == "statuses [1, 1]\n"
    assert jobs.run(code, ATTEMPT="1")[0] == "[2, 2]\n[2, 2]\nstatuses [0, 0]\n"


def test_the_limit_on_open_files_is_raised_or_named(jobs):
    code = """
        import resource
        dist.init_process_group("gloo")
        from instep.distributed.backends.torch import network
        room = network.make_room_for_sockets
        network.make_room_for_sockets = lambda count: room(1024)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(os.environ["HARD"])))
        try:
            world().barrier()
            say("limit", resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        except RankLostError as error:
            say(error)
    """
    assert jobs.run(code, HARD="4096")[0] == "limit 2048\nlimit 2048\nstatuses [0, 0]\n"
    assert re.search(
        r"needs 10\d\d open files, and may have 1024.*ulimit -Hn", jobs.run(code, HARD="1024")[0]
    )


def test_launch_ends_unequal_steps_and_names_the_scripts_line(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from instep.distributed import DeadlineError, launch, parallelize, settings, world

def train():
    settings._WARNING_SECONDS = 1.0
    model = torch.nn.Linear(1, 1)
    model, optimizer = parallelize(model, torch.optim.SGD(model.parameters()))
    for _ in range(5 + world().rank):
        model(torch.ones(1)).backward()
        optimizer.step()

if __name__ == "__main__":
    try:
        launch(train, backend="gloo", nprocs=2)
    except DeadlineError as error:
        print(error)
""")
    error = squeeze(run_python(tmp_path / "train.py"))
    assert "rank 0 | has finished, after step 5\n" in error
    assert "rank 1 | waits in gradient averaging, step 6 | train.py:10 in train" in error
