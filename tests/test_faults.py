"""A few trials of the campaign that `make faults` runs in full."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux"),
]

# Trials of seed 0 with one task and world size, so that they share one undisturbed run.
KILL, DAMAGE, KILL_THE_WRITER, SIGTERM = 18, 25, 51, 84


@pytest.fixture
def campaign(tmp_path):
    def run(launcher, *trials, root=ROOT):
        options = ["--seed", "0", "--folder", tmp_path, "--launchers", launcher, "--only", *map(str, trials)]
        command = [sys.executable, root / "benchmarks" / "faults", *options]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def assert_passed(result, *kinds):
    assert result.returncode == 0, result.stdout + result.stderr
    for kind in kinds:
        assert f"| {kind} | 1 | 1 |" in result.stdout


@pytest.mark.gloo
def test_nothing_is_lost_on_gloo(campaign):
    result = campaign("gloo", KILL, DAMAGE, KILL_THE_WRITER, SIGTERM)
    assert_passed(result, "kill", "damage", "kill the writer", "sigterm")


@pytest.mark.horovod
def test_nothing_is_lost_on_horovod(campaign, pytestconfig):
    if "horovod" not in (pytestconfig.getoption("--backend") or ()) and not importlib.util.find_spec(
        "horovod"
    ):
        pytest.skip("Horovod is not installed")
    assert_passed(campaign("horovod", KILL, SIGTERM), "kill", "sigterm")


@pytest.mark.gloo
def test_the_campaign_notices_a_job_that_forgets_its_optimizer(campaign, tmp_path):
    for folder in "examples", "benchmarks/faults":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = tmp_path / "examples" / "train.py"
    script.write_text(script.read_text().replace('"optimizer": optimizer, ', ""))

    result = campaign("gloo", KILL_THE_WRITER, root=tmp_path)
    assert result.returncode == 1
    assert "the final weights, at step 84, are not the undisturbed run's" in result.stdout
