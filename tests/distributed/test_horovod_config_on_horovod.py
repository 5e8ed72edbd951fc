"""The config against Horovod's own parser, and in a real job."""

import json
import os
import random
import sys

import pytest
import torch

from instep.distributed import horovod_env, launch
from instep.distributed.horovod_config.table import BY_FLAG
from instep.distributed.launcher.registry import launcher_for

pytestmark = [pytest.mark.horovod, pytest.mark.filterwarnings("ignore:.*(has no effect|has been replaced)")]

SWITCH, COUNT, NAME = [True, False], [0, 1, 7, 100, 4096], ["a.json", "two words", "DYNAMIC", ""]
KEYS = {
    "params": {
        "fusion_threshold_mb": COUNT,
        "cycle_time_ms": [0, 5, 0.25, 3.0, 1e-6],
        "cache_capacity": COUNT,
        "hierarchical_allreduce": SWITCH,
        "hierarchical_allgather": SWITCH,
        "torus_allreduce": SWITCH,
    },
    "autotune": {
        "enabled": SWITCH,
        "log_file": NAME,
        "warmup_samples": COUNT,
        "steps_per_sample": COUNT,
        "bayes_opt_max_samples": COUNT,
        "gaussian_process_noise": [0, 0.8, 1],
    },
    "timeline": {"filename": NAME, "mark_cycles": SWITCH},
    "stall_check": {"enabled": SWITCH, "warning_time_seconds": COUNT, "shutdown_time_seconds": COUNT},
    "library_options": {
        "mpi_threads_disable": SWITCH,
        "num_nccl_streams": COUNT,
        "thread_affinity": COUNT,
        "gloo_timeout_seconds": COUNT,
    },
    "logging": {"level": ["TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL"], "with_timestamp": SWITCH},
}
FLAG_VALUES = {"cycle_time_ms": 0.5, "autotune_gaussian_process_noise": 0.5, "log_level": "ERROR"}
FLAG_VALUES |= {"timeline_filename": "flag.json", "autotune_log_file": "flag.csv"}


@pytest.fixture(autouse=True)
def _needs_horovod(request):
    if reason := launcher_for("horovod").missing(2):
        (pytest.fail if "horovod" in (request.config.getoption("--backend") or ()) else pytest.skip)(reason)


def random_config(generator):
    config = {"controller": generator.choice(["gloo", "MPI", None])}
    for section, keys in KEYS.items():
        if generator.random() < 0.8:
            config[section] = {key: generator.choice(keys[key]) for key in keys if generator.random() < 0.6}
    return config


def test_horovod_gives_the_same_for_any_valid_file_and_flag(tmp_path, monkeypatch):
    import yaml
    from horovod.runner.common.util.config_parser import set_env_from_args
    from horovod.runner.launch import parse_args

    path, generator = tmp_path / "config.yaml", random.Random(0)
    flags = [flag for flag in BY_FLAG if flag != "ccl_bgt_affinity"]
    for flag in [None] * 100 + flags * 5:
        config = random_config(generator)
        path.write_text(yaml.safe_dump(config))
        words, overrides = [], {}
        if flag:
            overrides[flag] = True if BY_FLAG[flag].is_switch else FLAG_VALUES.get(flag, 33)
            words = [
                "--" + flag.replace("_", "-") + ("" if overrides[flag] is True else f"={overrides[flag]}")
            ]
        monkeypatch.setattr(sys, "argv", ["horovodrun", "-np", "2", "--config-file", str(path), *words])
        expected = set_env_from_args({}, parse_args())
        # Horovod says nothing here, which leaves an inherited HOROVOD_AUTOTUNE=1 on.
        if flag == "no_autotune" or config.get("autotune", {}).get("enabled") is False:
            expected.setdefault("HOROVOD_AUTOTUNE", "0")
        assert horovod_env(path, **overrides) == expected, (config, words)


@pytest.mark.slow
def test_the_file_takes_effect_and_beats_the_environment(tmp_path, monkeypatch):
    def add_and_show_environ():
        import horovod.torch as hvd

        hvd.allreduce(torch.ones(3), name="my_tensor")
        return os.environ["HOROVOD_CYCLE_TIME"], os.environ["HOROVOD_CACHE_CAPACITY"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOROVOD_TIMELINE", "inherited.json")
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "9")
    monkeypatch.setenv("HOROVOD_CACHE_CAPACITY", "77")
    config = tmp_path / "config.yaml"
    config.write_text(
        "params: {cycle_time_ms: 2}\ntimeline: {filename: my timeline.json, mark_cycles: 'true'}"
    )

    assert launch(add_and_show_environ, backend="horovod", nprocs=2, config=config) == [("2", "77")] * 2

    events = json.loads((tmp_path / "my timeline.json").read_text())
    assert "CYCLE_START" in {event.get("name") for event in events}
    assert "allreduce.my_tensor" in {event.get("args", {}).get("name") for event in events}
    assert not (tmp_path / "inherited.json").exists()
    assert os.environ["HOROVOD_CYCLE_TIME"] == "9"
