import json
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import run_python

REPORT = """\
from __future__ import annotations
import dataclasses, json, pickle, sys
import neighbour
from instep.distributed import launch, world

@dataclasses.dataclass
class Point:
    x: int

RANK = world().rank

def tenfold():
    return 10 * RANK

if __name__ == "__main__":
    world().barrier()
    report = {
        "backend": world().backend,
        "file": __file__,
        "argv": sys.argv,
        "neighbour": neighbour.NAME,
        "pickles": pickle.loads(pickle.dumps(Point(RANK))) == Point(RANK),
        "joined": launch(tenfold),
    }
    with open(f"rank{RANK}.json", "w") as file:
        json.dump(report, file)
    sys.exit()
"""
RAISES = """\
from instep.distributed import world

def train():
    if world().rank == 1:
        raise KeyError("no such column")
    world().barrier()

train()
"""


def in_new_process(folder, *argv):
    command = [sys.executable, "-m", "instep.cli", *argv]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_script_sees_what_it_would_under_python(backend, tmp_path):
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code/train.py").write_text(REPORT)
    (tmp_path / "my code/neighbour.py").write_text("NAME = 'found'")
    argv = ["my code/train.py", "--", "-n", "7", "--backend", "two words", "--help", ""]

    done = in_new_process(tmp_path, "run", "--backend", backend, "-n", "2", *argv)

    assert done.returncode == 0, done.stderr
    expected = {
        "backend": backend,
        "file": str(tmp_path / argv[0]),
        "argv": argv,
        "neighbour": "found",
        "pickles": True,
        "joined": [0, 10],
    }
    assert [json.loads(path.read_text()) for path in tmp_path.glob("rank*.json")] == [expected] * 2


@pytest.mark.slow
def test_an_exception_comes_with_its_rank_and_traceback(backend, instep):
    Path("train.py").write_text(RAISES)
    status, _, errors = instep("run", "--backend", backend, "-n", "2", "train.py")
    assert status == 1
    assert errors.startswith("instep run: error: Rank 1 failed: KeyError: 'no such column'")
    assert 'train.py", line 5, in train' in errors
    assert errors.count("Traceback") == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param("horovod", marks=pytest.mark.horovod)], indirect=True)
def test_a_config_file_chooses_horovod_and_takes_effect(backend, instep):
    Path("hvd.yaml").write_text("timeline: {filename: timeline.json}")
    Path("train.py").write_text(
        "import horovod.torch as hvd, torch\nhvd.allreduce(torch.ones(1), name='mine')"
    )
    assert instep("run", "-n", "2", "--config-file", "hvd.yaml", "train.py") == (0, "", "")
    assert "allreduce.mine" in Path("timeline.json").read_text()


@pytest.mark.slow
def test_loader_workers_of_thread_ranks_send_the_script_s_classes(tmp_path):
    (tmp_path / "train.py").write_text(
        "import collections, torch\n"
        "Sample = collections.namedtuple('Sample', 'x')\n"
        "options = dict(num_workers=1, multiprocessing_context='fork', timeout=60)\n"
        "(batch,) = torch.utils.data.DataLoader([Sample(1)], **options)\n"
        "print(type(batch) is Sample)\n"
    )
    done = in_new_process(tmp_path, "run", "--backend", "threads", "-n", "2", "train.py")
    assert (done.returncode, done.stdout.count("True")) == (0, 2), done.stderr


@pytest.mark.parametrize(
    ("argument", "status", "errors"),
    [
        ("0", 0, ""),
        ("3", 3, "instep run: Rank 1 failed: SystemExit: 3\n"),
        ("'no data'", 1, "instep run: Rank 1 failed: SystemExit: no data\n"),
    ],
)
def test_sys_exit_gives_the_status(instep, argument, status, errors):
    Path("a.py").write_text(f"import sys, instep.distributed as d\nif d.world().rank: sys.exit({argument})")
    assert instep("run", "--backend", "threads", "-n", "2", "--", "a.py") == (status, "", errors)


PREEMPTED = """\
import os, signal, time
from ignite.engine import Engine
from instep.distributed import launch, world
from instep.handlers import Checkpoint, Preemption

def step(engine, batch):
    if batch == 2 and world().rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.001)

def train():
    trainer = Engine(step)
    Preemption(Checkpoint({"trainer": trainer}, "run"), exit_code=75).attach(trainer)
    trainer.run(range(10_000))

launch(train)
open("went on", "w")
"""


@pytest.mark.slow
def test_the_exit_code_of_preemption_is_the_status(backend, tmp_path):
    (tmp_path / "train.py").write_text(PREEMPTED)
    done = in_new_process(tmp_path, "run", "--backend", backend, "-n", "2", "train.py")
    assert done.returncode == 75, done.stderr
    assert "failed" not in done.stderr
    assert "Traceback" not in done.stderr
    assert len(list(tmp_path.glob("run/*.pt"))) == 1
    assert not (tmp_path / "went on").exists()


def test_a_script_is_decoded_as_python_does(instep):
    Path("a.py").write_bytes("# coding: latin-1\r\nprint('café')\r\n".encode("latin-1"))
    assert instep("run", "--backend", "threads", "a.py") == (0, "café\n", "")


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["absent.py"], 1, "instep run: error: absent.py: No such file or directory"),
        (["."], 1, "instep run: error: .: Is a directory"),
        (["broken.py"], 1, 'broken.py", line 2'),
        (["-n", "0", "empty.py"], 1, "nprocs must be at least 1, got 0"),
        (["--backend", "nccl", "-n", "999", "empty.py"], 1, "Cannot launch on nccl"),
        (["--config-file", "broken.py", "empty.py"], 1, "broken.py, line"),
        (["--backend", "mpi", "empty.py"], 2, "invalid choice: 'mpi'"),
        ([], 2, "required: script.py"),
    ],
)
def test_a_mistake_is_one_message(instep, argv, status, message):
    Path("empty.py").touch()
    Path("broken.py").write_text("pass\nprint(")
    actual, output, errors = instep("run", *argv)
    assert (actual, output) == (status, "")
    assert message in errors
    assert "Traceback" not in errors


@pytest.mark.slow
def test_the_command_runs_from_a_path_without_being_installed(tmp_path):
    (tmp_path / "instep").symlink_to(Path(__file__).parents[2])
    # Without its metadata, which a copy on the path does not have.
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.metadata as m\n"
        "find = m.Distribution.from_name\n"
        "m.Distribution.from_name = lambda name: find('not-installed' if name == 'instep' else name)\n"
    )
    assert "not installed" in run_python("-m", "instep.cli", "--version", env={"PYTHONPATH": str(tmp_path)})
