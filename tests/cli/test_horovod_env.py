import json
import os
import subprocess
from pathlib import Path

import pytest


def test_flags_beat_the_file_and_warnings_stay_out_of_the_output(instep):
    Path("a.yaml").write_text("params: {cache_capacity: 1, torus_allreduce: true}\nautotune: {log_file: a}")
    flags = ["--cache-capacity", "2", "--no-torus-allreduce", "--log-level=info", "--tcp", "--gloo"]
    status, output, errors = instep("horovod-env", "a.yaml", *flags)
    assert status == 0
    assert output.splitlines() == [
        "export HOROVOD_CACHE_CAPACITY=2",
        "export HOROVOD_LOG_LEVEL=INFO",
        "export HOROVOD_TORUS_ALLREDUCE=0",
        "export NCCL_IB_DISABLE=1",
    ]
    assert errors.startswith("instep horovod-env: warning: a.yaml, line 2: autotune.log_file has no effect")


@pytest.mark.parametrize(
    "name",
    ["two  words", 'it\'s "it"', "$(touch made) `touch made` $HOME", "a\nb; *", "C:\\new", "~/é 時", "-n"],
)
def test_a_shell_gets_the_file_name_back(instep, name):
    Path("a.yaml").write_text(json.dumps({"timeline": {"filename": name}}))
    _, lines, _ = instep("horovod-env", "a.yaml")
    shown = subprocess.check_output(["sh", "-c", 'eval "$1"; printenv HOROVOD_TIMELINE', "sh", lines])
    assert os.fsdecode(shown) == name + "\n"
    assert os.listdir() == ["a.yaml"]


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        (["absent.yaml"], 1, "absent.yaml: No such file or directory"),
        (["a.yaml", "--cycle-time-ms", "-1"], 1, "cycle_time_ms must be a number from 0"),
        (["a.yaml", "--autotune", "--no-autotune"], 1, "contradict each other"),
        (["a.yaml", "--cycle", "1"], 2, "unrecognized arguments: --cycle"),
    ],
)
def test_a_mistake_prints_nothing_to_evaluate(instep, argv, status, message):
    Path("a.yaml").write_text("params: {cache_capacity: 1}")
    actual, output, errors = instep("horovod-env", *argv)
    assert (actual, output) == (status, "")
    assert message in errors
