"""Horovod's config file, without Horovod."""

import os
import sys
from pathlib import Path

import pytest

from instep.distributed import horovod_env, launch
from instep.distributed.horovod_config import launch_env

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

EVERYTHING = """\
params:
  fusion_threshold_mb: 32
  cycle_time_ms: 2.5
  cache_capacity: 2048
  hierarchical_allreduce: true
  hierarchical_allgather: false
  torus_allreduce: true
autotune:
  enabled: true
  log_file: café.csv
  warmup_samples: 5
  steps_per_sample: 20
  bayes_opt_max_samples: 50
  gaussian_process_noise: 0.9
timeline:
  filename: timeline.json
  mark_cycles: true
stall_check:
  enabled: true
  warning_time_seconds: 120
  shutdown_time_seconds: 240
library_options:
  mpi_threads_disable: true
  num_nccl_streams: 2
  thread_affinity: 1
  gloo_timeout_seconds: 60
  ccl_bgt_affinity: 3
logging:
  level: INFO
  hide_timestamp: true
"""
VARIABLES = {
    "HOROVOD_FUSION_THRESHOLD": "33554432",
    "HOROVOD_CYCLE_TIME": "2.5",
    "HOROVOD_CACHE_CAPACITY": "2048",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "1",
    "HOROVOD_HIERARCHICAL_ALLGATHER": "0",
    "HOROVOD_TORUS_ALLREDUCE": "1",
    "HOROVOD_AUTOTUNE": "1",
    "HOROVOD_AUTOTUNE_LOG": "café.csv",
    "HOROVOD_AUTOTUNE_WARMUP_SAMPLES": "5",
    "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE": "20",
    "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES": "50",
    "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE": "0.9",
    "HOROVOD_TIMELINE": "timeline.json",
    "HOROVOD_TIMELINE_MARK_CYCLES": "1",
    "HOROVOD_STALL_CHECK_DISABLE": "0",
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "240",
    "HOROVOD_MPI_THREADS_DISABLE": "1",
    "HOROVOD_NUM_NCCL_STREAMS": "2",
    "HOROVOD_THREAD_AFFINITY": "1",
    "HOROVOD_GLOO_TIMEOUT_SECONDS": "60",
    "HOROVOD_CCL_BGT_AFFINITY": "3",
    "HOROVOD_LOG_LEVEL": "INFO",
    "HOROVOD_LOG_HIDE_TIME": "1",
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, **overrides):
        Path("hvd.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return horovod_env("hvd.yaml", **overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(EVERYTHING, id="plain"),
        pytest.param(EVERYTHING.replace("_", "-"), id="dashes"),
        pytest.param(
            EVERYTHING.title().replace("Café.Csv", "café.csv").replace("Timeline.Json", "timeline.json"),
            id="case",
        ),
        pytest.param(
            "\n".join(line.replace(": ", ': "') + '"' * (": " in line) for line in EVERYTHING.splitlines()),
            id="quoted",
        ),
        pytest.param(EVERYTHING.replace("true", "yes").replace("false", "0"), id="other booleans"),
        pytest.param(EVERYTHING.replace("\n", "\r\n"), id="Windows line ends"),
        pytest.param(EVERYTHING.encode("utf-8-sig"), id="byte-order mark"),
        pytest.param(f"\ufeff{EVERYTHING}".encode("utf-16-le"), id="UTF-16 little-endian"),
        pytest.param(f"\ufeff{EVERYTHING}".encode("utf-16-be"), id="UTF-16 big-endian"),
    ],
)
def test_the_whole_table_however_it_is_written(load, content):
    assert load(content) == VARIABLES


@pytest.mark.parametrize(
    "content", ["", "# later\n", "---\n", "{}", "params:\n", "params: {cycle_time_ms: }"]
)
def test_nothing_set(load, content):
    assert load(content) == {}


@pytest.mark.parametrize(
    ("content", "variable", "text"),
    [
        ("params: {cycle_time_ms: 1e-3}", "CYCLE_TIME", "0.001"),
        ("params: {fusion_threshold_mb: 0.5}", "FUSION_THRESHOLD", "524288"),
        ("params: {cache_capacity: 1e3}", "CACHE_CAPACITY", "1000"),
        ("params: {cache_capacity: 1_024}", "CACHE_CAPACITY", "1024"),
        ("params: {cache_capacity: 08}", "CACHE_CAPACITY", "8"),
        ("autotune: {enabled: false}", "AUTOTUNE", "0"),
        ("timeline: {filename: 1.10}", "TIMELINE", "1.10"),
        ("timeline: {filename: 2024-01-31}", "TIMELINE", "2024-01-31"),
        ("stall_check: {enabled: false}", "STALL_CHECK_DISABLE", "1"),
        ("stall_check: {enabled: null}", "STALL_CHECK_DISABLE", "0"),
        ("library_options: {thread_affinity: '0, 4'}", "THREAD_AFFINITY", "0,4"),
        ("library_options: {thread_affinity: [0, 4]}", "THREAD_AFFINITY", "0,4"),
        ("logging: {with_timestamp: true, hide_timestamp: false}", "LOG_HIDE_TIME", "0"),
    ],
)
def test_values_read_as_intended(load, content, variable, text):
    assert load(content) == {f"HOROVOD_{variable}": text}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("parms: {}", "line 1: unknown key 'parms'. The nearest one is 'params'."),
        (
            "params:\n  cycle_time: 1",
            "line 2: unknown key 'params.cycle_time'. The nearest one is 'cycle_time_ms'",
        ),
        ("params:\n  level: INFO", "The nearest one is 'level', in the section 'logging'."),
        ("cache_capacity: 1", "The nearest one is 'cache_capacity', in the section 'params'."),
        ("params.cache_capacity: 1", "The nearest one is 'cache_capacity', in the section 'params'."),
        (
            "params: {cache_capacity: true}",
            "params.cache_capacity must be a whole number from 0 to 2147483647, got True",
        ),
        ("params: {cache_capacity: 1.5}", "got 1.5"),
        ("params: {cache_capacity: -1}", "got -1"),
        ("params: {cache_capacity: 2147483648}", "got 2147483648"),
        ("params: {cache_capacity: 0100}", "is 0100, which YAML reads as octal, 64. Write 100 or 64."),
        ("params: {cache_capacity: {a: 1}}", "got {...}"),
        (
            "params: {cycle_time_ms: .nan}",
            "params.cycle_time_ms must be a number from 0 to 2147483647, got nan",
        ),
        ("params: {cycle_time_ms: .inf}", "got inf"),
        ("params:\n  cycle_time_ms: 2,5", "got '2,5'"),
        ("params: {fusion_threshold_mb: 32 MB}", "got '32 MB'"),
        ("params: {torus_allreduce: 2}", "params.torus_allreduce must be true or false, got 2"),
        ("autotune: {gaussian_process_noise: 1.5}", "must be a number from 0 to 1, got 1.5"),
        ("autotune: true", "autotune must be a section of enabled, log_file,"),
        ("timeline: {filename: true}", "timeline.filename must be a file name, got True"),
        ('timeline: {filename: "a\\0b"}', "must be a file name, got 'a\\x00b'"),
        ("library_options: {thread_affinity: []}", "such as 0 or [0, 4], got []"),
        ("logging: {level: loud}", "one of TRACE, DEBUG, INFO, WARNING, ERROR, FATAL, got 'loud'"),
        ("controller: nccl", "controller must be one of gloo, mpi, got 'nccl'"),
        (
            "logging:\n  level: INFO\n  Level: ERROR",
            "line 3: logging.level is given twice, as 'INFO' and as 'ERROR'",
        ),
        ("params: {}\nparams: {}", "line 2: params is given twice"),
        ("logging:\n  with_timestamp: true\n  hide_timestamp: true", "contradict each other"),
        ("- params", "line 1: expected sections"),
        ("[a]: 1", "a key must be a name"),
        ("params:\n\tcache_capacity: 1", "line 2: not valid YAML"),
        ("controller:\xa0gloo\nparams: {}", "Line 1 has a no-break space"),
        ('timeline: {filename: "\\ud800"}', "a file name that the locale's encoding"),
        ("params: {}\n---\nlogging: {}", "expected a single document"),
        ("# café".encode("latin-1"), "Save it as UTF-8"),
        ("params: !!python/object/apply:os.mkdir [made]", "expected a plain value"),
        ("params: &self {cache_capacity: *self}", "got {...}"),
        pytest.param("params: {cache_capacity: 0x" + "f" * 9000 + "}", "got '0xfff", id="long"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("# padding\n" * 20_000, "at most 128 KiB", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_file(load, content, message):
    with pytest.raises(ValueError, match=r"hvd\.yaml") as raised:
        load(content)
    assert message in str(raised.value)
    assert os.listdir() == ["hvd.yaml"]


def test_aliases_are_not_expanded(load):
    levels = ["&a0 [0]"] + [f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(30)]
    with pytest.raises(ValueError, match="thread_affinity must be"):
        load(f"library_options: {{thread_affinity: [{', '.join(levels)}]}}")


@pytest.mark.parametrize(
    ("content", "message", "variables"),
    [
        ("autotune: {warmup_samples: 1}", "warmup_samples has no effect: autotune.enabled", []),
        ("autotune: {enabled: no, log_file: a}", "log_file has no effect", ["AUTOTUNE"]),
        ("timeline: {mark_cycles: true}", "mark_cycles has no effect: there is no timeline.filename", []),
        ("library_options: {num_nccl_streams: 0}", "ignores 0", ["NUM_NCCL_STREAMS"]),
        ("controller: MPI", "controller has no effect: .* horovodrun --mpi", []),
        ("controller: gloo\nlibrary_options: {mpi_threads_disable: on}", "is Gloo", ["MPI_THREADS_DISABLE"]),
        (
            "stall_check: {shutdown_time_seconds: 59}",
            "below the warning time of 60 s",
            ["STALL_CHECK_DISABLE", "STALL_SHUTDOWN_TIME_SECONDS"],
        ),
        (
            "stall_check: {enabled: false, warning_time_seconds: 5}",
            "the stall check is off",
            ["STALL_CHECK_DISABLE", "STALL_CHECK_TIME_SECONDS"],
        ),
    ],
)
def test_a_setting_without_effect_warns(load, content, message, variables):
    with pytest.warns(UserWarning, match=rf"hvd\.yaml, line \d: .*{message}") as caught:
        assert set(load(content)) == {f"HOROVOD_{name}" for name in variables}
    assert [warning.filename for warning in caught] == [__file__]


def test_overrides_beat_the_file(load):
    overrides = {"cache_capacity": "0", "no_torus_allreduce": True, "log_with_timestamp": True, "tcp": True}
    assert load(EVERYTHING, **overrides, cycle_time_ms=None, autotune_log_file=Path("a.csv")) == VARIABLES | {
        "HOROVOD_CACHE_CAPACITY": "0",
        "HOROVOD_TORUS_ALLREDUCE": "0",
        "HOROVOD_LOG_HIDE_TIME": "0",
        "NCCL_IB_DISABLE": "1",
        "HOROVOD_AUTOTUNE_LOG": "a.csv",
    }
    assert load("controller: mpi\ntimeline: {filename: a}", gloo=True, timeline_filename="", tcp=False) == {}
    assert load("timeline: {mark_cycles: 1}", timeline_filename="a")["HOROVOD_TIMELINE_MARK_CYCLES"] == "1"


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"'cycle_time'\. The nearest one is 'cycle_time_ms'"):
        horovod_env(None, cycle_time=1)
    with pytest.raises(ValueError, match="override no_autotune must be true or false, got 'maybe'"):
        horovod_env(None, no_autotune="maybe")
    with pytest.raises(ValueError, match="contradict each other"):
        horovod_env(None, gloo=True, mpi=True)
    with pytest.raises(TypeError, match="a mapping or None, got 3"):
        horovod_env(3)
    with pytest.raises(FileNotFoundError, match=r"absent\.yaml"):
        horovod_env(tmp_path / "absent.yaml")


def test_a_mapping_needs_no_yaml_and_changes_nothing(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "yaml", None)
    monkeypatch.setenv("HOROVOD_CYCLE_TIME", "7")
    config, before = {"Logging": {"level": "debug"}}, dict(os.environ)
    assert horovod_env(config) == {"HOROVOD_LOG_LEVEL": "DEBUG"}
    assert (config, dict(os.environ)) == ({"Logging": {"level": "debug"}}, before)
    with pytest.raises(ModuleNotFoundError, match="pip install pyyaml"):
        load("")


def test_launch_has_the_gloo_controller_only():
    with pytest.raises(ValueError, match="controller is mpi, but launch starts Horovod with the Gloo"):
        launch(print, config={"controller": "mpi"})
    with pytest.warns(UserWarning, match="never fires with the Gloo controller"):
        launch_env({"stall_check": {"warning_time_seconds": 5}})
