"""Moving from ignite is a change of import."""

import importlib
import inspect
import pkgutil

import ignite.metrics
import pytest

import instep.metrics

OURS = {
    name: getattr(package, name)
    for package in (instep.metrics, instep.metrics.regression)
    for name in package.__all__
    if callable(getattr(package, name))
}
THEIRS = {
    name: value
    for found in pkgutil.walk_packages(ignite.metrics.__path__, "ignite.metrics.")
    for name, value in vars(importlib.import_module(found.name)).items()
    if name in OURS and value.__module__ == found.name
}


@pytest.mark.parametrize("name", OURS)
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
