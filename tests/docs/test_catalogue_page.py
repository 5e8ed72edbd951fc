"""The catalogue in the reference leaves out no metric."""

import inspect

import instep.metrics
from instep.metrics import Metric

from manual import ROOT


def test_it_names_every_metric():
    page = (ROOT / "docs/reference/catalogue.md").read_text(encoding="utf-8")
    exported = [getattr(instep.metrics, name) for name in instep.metrics.__all__]
    exported += [getattr(each, name) for each in filter(inspect.ismodule, exported) for name in each.__all__]
    names = {each.__name__ for each in exported if inspect.isclass(each) and issubclass(each, Metric)}
    assert {name for name in names - {"Metric"} if f"`{name}`" not in page} == set()
