"""Every private name that instep uses of another library. A new version that drops one fails here."""

import ast
import importlib
import inspect
from functools import reduce
from pathlib import Path

import ignite.handlers
import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world

from meshes import network, root_only

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for package in ("cli", "common", "distributed", "handlers", "metrics", "testing")
    for path in (ROOT / package).rglob("*.py")
}

# By the module that has them, or else by the example in `examples` that has them.
OF_THE_ENGINE = {
    "an Engine": """_compare_handlers _dataloader_iter _event_handlers _fire_event _get_data_length
        _init_iter _internal_run _internal_run_as_gen _internal_run_generator _internal_run_legacy
        _is_done _process_function _setup_engine""",
    "a handler with a filter": "_parent",
    "a DiskSaver": "_atomic",
    "ignite.handlers": "BasicTimeProfiler._as_first_started BasicTimeProfiler._as_last_started",
    "ignite.distributed.utils": "_SerialModel _model _need_to_sync",
}
OF_IGNITE_AND_TORCH = OF_THE_ENGINE | {
    "a Metric": """_check_usage _device _load_state_dict_per_rank _output_transform _skip_unrolling
        _state_dict_all_req_keys _state_dict_per_rank""",
    "an EpochMetric": "_result",
    "torch": """_C._DisableAutocast _C._current_graph_task_id _C.PyTorchFileReader
        _C.PyTorchFileWriter serialization._save _C._InferenceMode _C._set_grad_enabled
        _C._dynamo.eval_frame._FrameAction _C._dynamo.eval_frame._FrameExecStrategy
        _C._dynamo.eval_frame.set_code_exec_strategy
        autograd.Variable._execution_engine.queue_callback""",
    "torch.distributed": """Reducer._autograd_hook Reducer._rebuild_buckets distributed_c10d._world.pg_map
        ProcessGroup._get_backend ProcessGroup._get_sequence_number_for_group
        ProcessGroupGloo._Options._devices ProcessGroupGloo._Options._threads
        ProcessGroupGloo._Options._timeout""",
    # Builds with NCCL have _dump_nccl_trace_json too.
    "torch._C._distributed_c10d": "_dump_fr_trace_json",
    # The watchdog knows these by the names of their frames.
    "torch.autograd.graph": "_engine_run_backward",
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter._try_get_data",
    "torch.nn.parallel": "DistributedDataParallel._remove_autograd_hooks",
    "threading": "_register_atexit",
    "torch.utils._pytree": "tree_map_only",
    "torch.distributed._shard.sharded_tensor": "ShardedTensor",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "a Module": "_modules _non_persistent_buffers_set",
    "a compiled Module": "_orig_mod",
    "a Tensor": "_indices _values _version",
    "an Optimizer": "_opt_called _optimizer_step_post_hooks",
    "a SequentialLR": "_last_lr _schedulers",
    "a Module's state": "_metadata",
}
OF_BACKENDS = {
    "xla": {
        "torch_xla": "_XLAC._xla_get_replication_devices_count _XLAC._xla_runtime_is_initialized",
        "torch_xla._internal.pjrt": "initialize_multiprocess",
        "torch_xla._internal.tpu": "num_available_devices num_local_processes",
    },
    # These have no underscore, but are not in Horovod's documentation.
    "horovod": {
        "horovod.torch": """mpi_ops.HorovodInternalError mpi_ops._basics.shutdown mpi_ops._handle_map
            mpi_ops._basics._get_process_set_ids_and_ranks global_process_set.process_set_id""",
        "horovod.runner.http.http_server": "RendezvousHandler RendezvousHTTPServer",
    },
}
OF_DDP = {"a DDP": "_comm_hooks", "its module": "_ddp_params_and_buffers_to_ignore"}
# torch 2.9 has only _fsdp_param_group.
OF_FSDP = {
    "a module": "_get_fsdp_state _is_fsdp_managed_module",
    "its state": "_fsdp_param_group _fsdp_param_groups",
    "its group": "_partial_reduce_output",
    "a gathered parameter": "_unsharded_param",
}
# The source has these as keys of vars(), since a wrapper of torchmetrics hands attributes on.
OF_TORCHMETRICS = {
    "a metric": """_buffers _cache _computed _defaults _forward_cache _is_synced _modules _parameters
        _reductions _update_count""",
    "a collection": "_enable_compute_groups _groups _groups_checked _state_is_copy",
}
OF_PYTEST = {"a Parser": "_anonymous _groups"}
# Python documents the first six. The next is pytest's, on an object that only a hook is given. MONAI's
# MetricsSaver and Lightning's evaluation loop have the last two, which their own tests rely on.
NOT_LOOKED_UP = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_fields",
    "_getframe",
    "_make",
    "_replace",
    "_arg2fixturedefs",
    "_filenames",
    "_combined_loader",
}


def examples(folder):
    engine = Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.STARTED(once=1), lambda: None)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
    optimizer.step()
    return {
        "an Engine": engine,
        "a handler with a filter": engine._event_handlers[Events.STARTED][0][0],
        "a DiskSaver": ignite.handlers.DiskSaver(folder),
        "a Metric": ignite.metrics.Accuracy(),
        "an EpochMetric": ignite.metrics.EpochMetric(max),
        "a Module": torch.nn.Identity(),
        "a compiled Module": torch.compile(torch.nn.Identity(), backend="eager"),
        "a Module's state": torch.nn.Identity().state_dict(),
        "a Tensor": torch.zeros(1),
        "an Optimizer": optimizer,
        "a SequentialLR": torch.optim.lr_scheduler.SequentialLR(optimizer, schedulers, []),
        "a Parser": pytest.Parser(_ispytest=True),
    }


def missing(table, holders):
    def has(holder, dotted):
        # Not hasattr, since one of ignite's metrics claims to have any attribute.
        *path, name = dotted.split(".")
        return name in dir(reduce(getattr, path, holder)) or name in getattr(holder, "_modules", ())

    return [
        f"{name} of {place}"
        for place, names in table.items()
        for name in names.split()
        if not has(holders[place] if place in holders else importlib.import_module(place), name)
    ]


def listed(table):
    return {
        part for place, names in table.items() for name in [place, *names.split()] for part in name.split(".")
    }


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "xla"):
            texts = [each.value for each in node.args[:2] if isinstance(each, ast.Constant)]
            yield from (part for text in texts for part in text.split("."))


def defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("self."):
            yield getattr(node, "attr", "")


def test_the_names_of_ignite_torch_and_pytest_exist(tmp_path):
    assert missing(OF_IGNITE_AND_TORCH | OF_PYTEST, examples(tmp_path)) == []


def test_the_names_of_torchmetrics_exist():
    metric = (torchmetrics := importlib.import_module("torchmetrics")).SumMetric()
    holders = {"a metric": metric, "a collection": torchmetrics.MetricCollection(metric)}
    assert missing(OF_TORCHMETRICS, holders) == []


def test_the_key_of_ignites_metric_states():
    assert list(ignite.metrics.Accuracy().state_dict()) == ["__metric_state_per_rank"]


def test_the_variable_of_ignites_decorator():
    decorated = ignite.metrics.metric.sync_all_reduce("total")(lambda self: None)
    assert inspect.getclosurevars(decorated).nonlocals["attrs"] == ("total",)


@pytest.mark.ranks(backends=list(OF_BACKENDS), max_size=2)
def test_the_names_of_the_backend_exist(ranks):
    table = OF_BACKENDS[ranks.backend]
    assert ranks.run(lambda: missing(table, {}) if world().rank == 0 else []) == [[]] * ranks.size


@pytest.mark.ranks(backends=["gloo"], max_size=1)
def test_the_names_of_ddp_exist(ranks):
    def job():
        module, ddp = torch.nn.Linear(1, 1), torch.nn.parallel.DistributedDataParallel
        ddp._set_params_and_buffers_to_ignore_for_model(module, [])
        return missing(OF_DDP, {"a DDP": ddp(module), "its module": module})

    assert ranks.run(job) == [[]]


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
def test_the_names_of_fsdp_exist(ranks):
    def job():
        (module := root_only(network())).unshard()
        group = (state := module._get_fsdp_state())._fsdp_param_group
        holders = module, state, group, group.fsdp_params[0]
        return missing(OF_FSDP, dict(zip(OF_FSDP, holders, strict=True)))

    assert ranks.run(job) == [[], []]


def test_the_source_uses_no_other():
    tables = OF_IGNITE_AND_TORCH, OF_DDP, OF_FSDP, OF_PYTEST, OF_TORCHMETRICS, *OF_BACKENDS.values()
    known = NOT_LOOKED_UP.union(*map(listed, tables))
    known |= {name for tree in SOURCES.values() for name in defined_in(tree)}
    used = {(path, name) for path, tree in SOURCES.items() for name in used_in(tree) if is_private(name)}
    assert {(path, name) for path, name in used if name not in known} == set()


def test_one_file_touches_the_engines():
    private = set(filter(is_private, listed({"": OF_THE_ENGINE["an Engine"]})))
    assert [path for path, tree in SOURCES.items() if private & set(used_in(tree))] == [
        "handlers/engine/internals.py"
    ]
