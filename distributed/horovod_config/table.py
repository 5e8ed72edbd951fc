"""Every setting: its key in the file, horovodrun's flags for it, and its variable."""

from typing import NamedTuple

from .values import Convert, boolean, cores, count, file_name, fraction, mebibytes, negated, number, one_of


class Setting(NamedTuple):
    key: str | None
    variable: str
    convert: Convert
    flag: str | None = None
    opposite_flag: str | None = None

    @property
    def is_switch(self) -> bool:
        return self.convert in (boolean, negated)


def _switch(key: str, variable: str, flag: str, convert: Convert = boolean) -> Setting:
    return Setting(key, variable, convert, flag, f"no_{flag}")


# The launcher sets this one, so it is checked but never returned.
CONTROLLER = "HOROVOD_CONTROLLER"
_level = one_of("TRACE", "DEBUG", "INFO", "WARNING", "ERROR", "FATAL")

# fmt: off
SETTINGS = (
    Setting("controller", CONTROLLER, one_of("gloo", "mpi")),

    Setting("params.fusion_threshold_mb", "HOROVOD_FUSION_THRESHOLD", mebibytes, "fusion_threshold_mb"),
    Setting("params.cycle_time_ms", "HOROVOD_CYCLE_TIME", number, "cycle_time_ms"),
    Setting("params.cache_capacity", "HOROVOD_CACHE_CAPACITY", count, "cache_capacity"),
    _switch("params.hierarchical_allreduce", "HOROVOD_HIERARCHICAL_ALLREDUCE", "hierarchical_allreduce"),
    _switch("params.hierarchical_allgather", "HOROVOD_HIERARCHICAL_ALLGATHER", "hierarchical_allgather"),
    _switch("params.torus_allreduce", "HOROVOD_TORUS_ALLREDUCE", "torus_allreduce"),

    _switch("autotune.enabled", "HOROVOD_AUTOTUNE", "autotune"),
    Setting("autotune.log_file", "HOROVOD_AUTOTUNE_LOG", file_name, "autotune_log_file"),
    Setting("autotune.warmup_samples", "HOROVOD_AUTOTUNE_WARMUP_SAMPLES", count, "autotune_warmup_samples"),
    Setting("autotune.steps_per_sample", "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", count,
            "autotune_steps_per_sample"),
    Setting("autotune.bayes_opt_max_samples", "HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", count,
            "autotune_bayes_opt_max_samples"),
    Setting("autotune.gaussian_process_noise", "HOROVOD_AUTOTUNE_GAUSSIAN_PROCESS_NOISE", fraction,
            "autotune_gaussian_process_noise"),

    Setting("timeline.filename", "HOROVOD_TIMELINE", file_name, "timeline_filename"),
    _switch("timeline.mark_cycles", "HOROVOD_TIMELINE_MARK_CYCLES", "timeline_mark_cycles"),

    _switch("stall_check.enabled", "HOROVOD_STALL_CHECK_DISABLE", "stall_check", negated),
    Setting("stall_check.warning_time_seconds", "HOROVOD_STALL_CHECK_TIME_SECONDS", count,
            "stall_check_warning_time_seconds"),
    Setting("stall_check.shutdown_time_seconds", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", count,
            "stall_check_shutdown_time_seconds"),

    _switch("library_options.mpi_threads_disable", "HOROVOD_MPI_THREADS_DISABLE", "mpi_threads_disable"),
    Setting("library_options.num_nccl_streams", "HOROVOD_NUM_NCCL_STREAMS", count, "num_nccl_streams"),
    Setting("library_options.thread_affinity", "HOROVOD_THREAD_AFFINITY", cores, "thread_affinity"),
    Setting("library_options.gloo_timeout_seconds", "HOROVOD_GLOO_TIMEOUT_SECONDS", count,
            "gloo_timeout_seconds"),
    Setting(None, "NCCL_IB_DISABLE", boolean, "tcp"),

    Setting("logging.level", "HOROVOD_LOG_LEVEL", _level, "log_level"),
    Setting("logging.with_timestamp", "HOROVOD_LOG_HIDE_TIME", negated,
            "log_with_timestamp", "log_without_timestamp"),

    # From older versions of Horovod.
    Setting("library_options.ccl_bgt_affinity", "HOROVOD_CCL_BGT_AFFINITY", count, "ccl_bgt_affinity"),
    _switch("logging.hide_timestamp", "HOROVOD_LOG_HIDE_TIME", "log_hide_timestamp"),
)
# fmt: on

BY_KEY = {setting.key: setting for setting in SETTINGS if setting.key}
BY_FLAG = {flag: setting for setting in SETTINGS for flag in (setting.flag, setting.opposite_flag) if flag}
CONTROLLER_FLAGS = ("gloo", "mpi")
SECTIONS = tuple(dict.fromkeys(key.partition(".")[0] for key in BY_KEY if "." in key))
