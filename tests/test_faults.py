"""A few trials of the campaign that `make faults` runs in full."""

import importlib.util
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks" / "faults"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux"),
]


@pytest.fixture
def module(monkeypatch):
    """Imports one of the campaign's files, whose names are too common to stay imported."""
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    for path in FOLDER.glob("[!_]*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def campaign(tmp_path, module):
    def number_of(launcher, kind, launchers):
        """Trials with one task and world size share one undisturbed run."""
        wanted = (launcher, kind, "digits", 2, 2)
        trials = (module("plan").draw(0, number, launchers) for number in count())
        return next(t.number for t in trials if (t.launcher, t.kind, t.task, t.size, t.resume_size) == wanted)

    def run(root=ROOT, **kinds_by_launcher):
        launchers = list(kinds_by_launcher)
        numbers = [number_of(each, kind, launchers) for each in launchers for kind in kinds_by_launcher[each]]
        options = ["--seed", "0", "--folder", tmp_path, "--launchers", *launchers]
        command = [sys.executable, root / "benchmarks" / "faults", *options, "--only", *map(str, numbers)]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def assert_passed(result, trials, reported):
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"| all | {trials} | {trials} | {reported} |" in result.stdout


def skip_without(package, backend, config):
    if backend not in (config.getoption("--backend") or ()) and not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


@pytest.mark.gloo
def test_nothing_is_lost_on_gloo(campaign):
    kinds = ["kill", "damage", "kill the writer", "sigterm", "stuck in the loader", "unequal steps"]
    assert_passed(campaign(gloo=kinds, torchrun=["elastic restart"]), trials=7, reported=2)


@pytest.mark.gloo
def test_nothing_is_lost_in_a_sharded_background_save_to_s3(module, tmp_path):
    trials = (module("plan_of_saves").draw(0, number) for number in count())
    wanted = ("kill in a save", "sharded, background, remote", "digits", 2)
    number = next(t.number for t in trials if (t.kind, t.saving.way, t.task, t.size) == wanted)
    command = [sys.executable, FOLDER, "--saves", "--folder", tmp_path, "--only", str(number)]
    assert_passed(subprocess.run(command, capture_output=True, text=True), trials=1, reported=0)


@pytest.mark.horovod
def test_nothing_is_lost_on_horovod(campaign, pytestconfig):
    skip_without("horovod", "horovod", pytestconfig)
    assert_passed(campaign(horovod=["kill", "sigterm"]), trials=2, reported=0)


@pytest.mark.tpu
def test_a_stuck_replica_is_named_on_xla(campaign, pytestconfig):
    skip_without("torch_xla", "xla", pytestconfig)
    assert_passed(campaign(xla=["stuck in a step"]), trials=1, reported=1)


@pytest.mark.gloo
def test_the_campaign_notices_a_job_that_forgets_its_optimizer(campaign, tmp_path):
    for folder in "examples", "benchmarks", "tests/support":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    script = tmp_path / "examples" / "train.py"
    script.write_text(script.read_text().replace('"optimizer": optimizer, ', ""))

    result = campaign(gloo=["kill the writer"], root=tmp_path)
    assert result.returncode == 1
    assert "the final weights, at step 84, are not the undisturbed run's" in result.stdout


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("rank 1 ", "rank 2 "),
        ("held up by rank 1", "held up by ranks 0, 1"),
        ("held up by rank 1", ""),
        ("collective, iteration 5", "collective, iteration 4"),
        ("sticking.py", "engine.py"),
        (".py:{line}", ".py:1{line}"),
        ("_sleep", "forward"),
        ("is in no collective", "is not answering"),
        ("wait in gradient averaging", "are in no collective"),
        ("ranks 0, 2", "rank 0"),
        ("instep: ranks have been waiting for 3 s.", ""),
    ],
)
def test_the_campaign_notices_a_wrong_report(module, right, wrong):
    trial = module("plan").draw(0, 0, ["gloo"])
    trial = replace(trial, kind="stuck in a step", form="asleep", size=3, rank=1)
    report = (
        "instep: ranks have been waiting for 3 s.\n"
        "  ranks 0, 2  wait in gradient averaging, iteration 5  rank.py:41 in work\n"
        "  rank 1      is in no collective, iteration 5         sticking.py:{line} in _sleep\n"
        "The job is held up by rank 1.\n"
    )

    def breaches(text):
        text = text.format(line=(FOLDER / "sticking.py").read_text().split("time.sleep")[0].count("\n") + 1)
        notes = {"fault": [SimpleNamespace(step=5)], "error": []}
        run = SimpleNamespace(size=3, failure=text, output=lambda: text, notes=notes.get)
        return list(module("naming").of_a_held_up_run(run, trial))

    assert breaches(report) == []
    assert breaches(report.replace(right, wrong))


def test_200_trials_have_every_form_and_each_launcher_meets_its_faults_twice(module):
    plan = module("plan")
    trials = [plan.draw(0, number, plan.LAUNCHERS) for number in range(200)]
    forms = {(kind, form) for kind, forms in plan.FAULTS.items() for form in forms}
    assert {(trial.kind, trial.form) for trial in trials} == forms

    pairs = Counter((trial.launcher, trial.kind) for trial in trials)
    alone = [plan.draw(0, number, [launcher]) for launcher in plan.LAUNCHERS for number in range(20)]
    assert min(pairs[trial.launcher, trial.kind] for trial in alone) >= 2
