"""Moving from ignite is a change of import."""

import importlib
import inspect
import pkgutil

import ignite.metrics
import pytest

import instep.metrics

from helpers import run_python

OURS = {
    name: getattr(package, name)
    for package in (
        instep.metrics,
        instep.metrics.regression,
        instep.metrics.clustering,
        instep.metrics.fairness,
    )
    for name in package.__all__
    if callable(getattr(package, name))
}
THEIRS = {
    name: value
    for found in pkgutil.walk_packages(ignite.metrics.__path__, "ignite.metrics.")
    for name, value in vars(importlib.import_module(found.name)).items()
    if name in OURS and value.__module__ == found.name
}
ONLY_OURS = (
    "Bootstrap",
    "BySlice",
    "CalibrationError",
    "Interval",
    "Weighted",
    "WordErrorRate",
    "from_torchmetrics",
)


@pytest.mark.parametrize("name", [name for name in OURS if name not in ONLY_OURS])
def test_has_ignites_module_path_and_arguments(name):
    theirs = THEIRS[name]
    assert getattr(importlib.import_module(theirs.__module__.replace("ignite", "instep")), name) is OURS[name]
    wanted, ours = (
        list(inspect.signature(f.__init__ if inspect.isclass(f) else f).parameters.values())
        for f in (theirs, OURS[name])
    )
    wanted, ours = ([each for each in parameters if each.name != "self"] for parameters in (wanted, ours))
    assert [each.name for each in ours[: len(wanted)]] == [each.name for each in wanted]
    for own, original in zip(ours, wanted, strict=False):
        assert own.kind == original.kind
        if isinstance(original.default, bool | int | float | str | None):
            assert own.default == original.default


MODULES = [found.name for found in pkgutil.walk_packages(ignite.metrics.__path__, "ignite.metrics.")]


@pytest.mark.parametrize("path", ["ignite.metrics", *MODULES])
def test_every_name_imports_and_is_ignites_own_unless_it_is_rewritten(path):
    theirs, ours = (importlib.import_module(each) for each in (path, path.replace("ignite", "instep")))
    for name, value in vars(theirs).items():
        if name in getattr(theirs, "__all__", ()) or getattr(value, "__module__", None) == path:
            own = getattr(ours, name)
            assert own is value or inspect.getmodule(own).__name__.startswith("instep."), name
            assert own is OURS.get(name, own)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["accuracy", "regression.r2_score", "gan.fid"])
def test_find_spec_finds_each_path_before_anything_is_imported(first):
    paths = [f"instep.metrics.{first}", *(path.replace("ignite", "instep") for path in MODULES)]
    run_python("-c", f"from importlib.util import find_spec; assert all(map(find_spec, {paths}))")


def test_only_gpu_info_is_left_to_ignite():
    left = set()
    for path in MODULES:
        module = importlib.import_module(path.replace("ignite", "instep"))
        for name, value in vars(module).items():
            is_metric = inspect.isclass(value) and ignite.metrics.Metric in value.__mro__
            if is_metric and not name.startswith("_") and value.__module__.startswith("ignite."):
                left.add(name)
    assert left == {"GpuInfo"}
