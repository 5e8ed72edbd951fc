"""Every name, call and command line that a release accepted still means the same. Additions are free."""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from instep.cli import main
from instep.distributed import train_loader

from helpers import run_python

RELEASES = {
    path.parent.name: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted(Path(__file__).parent.glob("*/names.json"))
}
TRAIN_LOADER = "what train_loader returns"
REQUIRED, OBJECT = "required", "an object"
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
BY_NAME = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")


def pinned(part):
    cases = [
        pytest.param(name, value, id=f"{version}-{name}")
        for version, release in RELEASES.items()
        for name, value in release[part].items()
    ]
    return pytest.mark.parametrize(("name", "released"), cases)


def find(name):
    if name == TRAIN_LOADER:
        return type(train_loader([0], 1))
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def is_plain(value):
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def parameters_of(function, bound=False):
    """Each as "name kind default". An object's text is not part of the promise."""

    def default(each):
        if each.default is each.empty and not each.kind.name.startswith("VAR"):
            return REQUIRED
        return repr(each.default) if is_plain(each.default) else OBJECT

    # Metric.__new__ takes anything, and would hide the signature.
    if inspect.isclass(function):
        function, bound = function.__init__, True
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    return [f"{each.name} {each.kind.name} {default(each)}" for each in parameters]


def needs_an_instance(cls, member):
    return not isinstance(inspect.getattr_static(cls, member), staticmethod | classmethod)


def parameters_of_method(cls, member):
    return parameters_of(getattr(cls, member), bound=needs_an_instance(cls, member))


def breaks(released, today):
    """How a call that fitted the released parameters could fail or bind otherwise today."""
    old, new = ([each.split(" ", 2) for each in side] for side in (released, today))
    old_places, new_places = ([each for each in side if each[1] in POSITIONAL] for side in (old, new))
    by_name, matched = {each[0]: each for each in new if each[1] in BY_NAME}, []
    for place, (name, kind, default) in enumerate(old):
        if kind in POSITIONAL:
            match = new_places[place] if place < len(new_places) else None
            match = match if kind == "POSITIONAL_ONLY" or match == by_name.get(name) else None
        elif kind == "KEYWORD_ONLY":
            match = by_name.get(name)
        else:
            match = next((each for each in new if each[1] == kind), None)
            match = None if kind == "VAR_POSITIONAL" and len(new_places) != len(old_places) else match
        matched.append(match)
        if match is None:
            yield f"{name} is gone, or has moved"
        elif default != REQUIRED and (match[2] == REQUIRED or default not in (OBJECT, match[2])):
            yield f"the default of {name} was {default}, and is {match[2]}"
    yield from (
        f"{each[0]} is new and required" for each in new if each[2] == REQUIRED and each not in matched
    )


def has_attribute(cls, name):
    """On the class, or set on its instances."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("instep.")]
    return (
        hasattr(cls, name)
        or name in getattr(cls, "__dataclass_fields__", ())
        or any(
            isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr == name
            for base in ours
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base))))
        )
    )


def commands():
    """The arguments of each command, by flag or by place."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=EOFError)
    with stop as parse, pytest.raises(EOFError):
        main([])
    top = parse.call_args.args[0]
    (below,) = (action.choices for action in top._actions if isinstance(action.choices, dict))

    def arguments(parser):
        places = (f"argument {place}" for place in range(1, 100))
        return {
            flag: {
                "values": action.nargs,
                "default": action.default,
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
            for action in parser._actions
            for flag in action.option_strings or [next(places)]
        }

    return {"instep": arguments(top)} | {f"instep {name}": arguments(each) for name, each in below.items()}


def offered_by_pytest(folder):
    """The flags and markers that a project without settings of its own has."""
    flags = re.findall(r"--[\w-]+", run_python("-m", "pytest", "--help", cwd=folder))
    markers = re.findall(r"^@pytest\.mark\.\w+", run_python("-m", "pytest", "--markers", cwd=folder), re.M)
    return {*flags, *markers}


@pinned("packages")
def test_a_package_still_exports_its_names(name, released):
    assert set(released) <= set(importlib.import_module(name).__all__)


@pinned("paths")
def test_ignites_module_path_still_leads_to_the_same_objects(name, released):
    module = importlib.import_module(name)
    for exported in released:
        assert getattr(module, exported.rpartition(".")[2]) is find(exported)


@pinned("names")
def test_a_name_still_takes_the_same_calls(name, released):
    value, faults = find(name), []
    if "parameters" in released:
        faults += breaks(released["parameters"], parameters_of(value))
    for base in released.get("bases", ()):
        assert issubclass(value, pkgutil.resolve_name(base))
    for member, parameters in released.get("methods", {}).items():
        faults += (f"{member}: {each}" for each in breaks(parameters, parameters_of_method(value, member)))
    faults += (
        f"{each} needs an instance" for each in released.get("static", ()) if needs_an_instance(value, each)
    )
    faults += (f"{each} is gone" for each in released.get("attributes", ()) if not has_attribute(value, each))
    assert faults == []


@pinned("commands")
def test_a_command_still_takes_the_same_lines(name, released):
    today = commands()[name]
    for flag, old in released.items():
        new = today[flag]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), flag
        assert not new["choices"] or (old["choices"] and set(old["choices"]) <= set(new["choices"])), flag
    was_required = {flag for flag, old in released.items() if old["required"]}
    assert {flag for flag, new in today.items() if new["required"]} <= was_required


@pytest.mark.slow
def test_the_plugin_still_has_its_options_and_markers(tmp_path):
    assert {each for release in RELEASES.values() for each in release["pytest"]} <= offered_by_pytest(
        tmp_path
    )


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, *, c=len: 0, True),
        (lambda a=0, b=1, c=None, d=2, *, e=3, **more: 0, True),
        (lambda b, a=1, *, c=len: 0, False),
        (lambda a, d=2, b=1, *, c=len: 0, False),
        (lambda a, /, b=1, *, c=len: 0, False),
        (lambda a, *, b=1, c=len: 0, False),
        (lambda a, b=2, *, c=len: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a, b=1, *, c=len, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_what_counts_as_compatible(later, is_compatible):
    faults = list(breaks(parameters_of(lambda a, b=1, *, c=abs: 0), parameters_of(later)))
    assert (not faults) == is_compatible
