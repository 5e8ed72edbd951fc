"""Records a release for the tests beside this file: python tests/release/pin.py CHECKOUT

The package `instep` must be the one in CHECKOUT. The files go to a new folder, named by its version.
"""

import gzip
import importlib
import inspect
import io
import json
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import instep.metrics
from instep.distributed import launch

PACKAGES = [
    "instep.distributed",
    "instep.handlers",
    "instep.metrics",
    *(f"instep.metrics.{name}" for name in ("nlp", "rec_sys", "regression", "statistics")),
    "instep.testing",
]
# The docs name these, and they have no __all__.
MODULES = ["instep.metrics.exact", "instep.metrics.inputs"]
PYTEST = [
    *(
        f"--{prefix}{name}"
        for name in ("backend", "world-size", "ranks-timeout")
        for prefix in ("", "instep-")
    ),
    *(f"@pytest.mark.{name}" for name in ("ranks", "gloo", "threads", "gpu", "horovod", "tpu")),
]


def write_json(path, value, depth):
    """A line for each entry at that depth. Python writes floats with all their bits."""

    def text(value, level):
        if level == depth or not isinstance(value, dict | list):
            return json.dumps(value)
        if isinstance(value, dict):
            ends, lines = "{}", [f"{json.dumps(key)}: {text(each, level + 1)}" for key, each in value.items()]
        else:
            ends, lines = "[]", [text(each, level + 1) for each in value]
        inside = ",\n".join(" " * (level + 1) + line for line in lines)
        return f"{ends[0]}\n{inside}\n{' ' * level}{ends[1]}"

    path.write_text(text(value, 0) + "\n", encoding="utf-8")


def as_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def write_tensors(path, value):
    path.write_bytes(gzip.compress(as_bytes(value), mtime=0))


def defined_in(module):
    """Its public names, less those that it only imports."""
    source = inspect.getsource(importlib.import_module(module))
    return [
        "".join(found) for found in re.findall(r"^(?:def|class) ([^\W_]\w*)|^([^\W_]\w*) =", source, re.M)
    ]


def ignites_paths(exported):
    """The modules that have a name of ignite's, each with the exported names that belong there."""
    paths = {}
    for path, module in sorted(sys.modules.items()):
        if not path.startswith(("instep.metrics.", "instep.handlers.")) or path in PACKAGES:
            continue
        try:
            theirs = importlib.import_module(path.replace("instep", "ignite", 1))
        except ModuleNotFoundError:
            continue
        for name, value in exported.items():
            short = name.rpartition(".")[2]
            belongs = (
                getattr(value, "__module__", None) == path
                or short in getattr(module, "__all__", ())
                or getattr(getattr(theirs, short, None), "__module__", None) == theirs.__name__
                or module.__spec__ is None
            )
            if belongs and vars(module).get(short) is value:
                paths.setdefault(path, []).append(name)
    return paths


def describe(value, tests):
    if not inspect.isclass(value):
        return {"parameters": tests.parameters_of(value)} if inspect.isfunction(value) else {}
    members = {
        name: inspect.getattr_static(value, name)
        for base in reversed(value.__mro__)
        if base.__module__.startswith("instep.")
        for name in vars(base)
        if name == "__call__" or not name.startswith("_")
    }
    methods = [name for name in members if inspect.isroutine(getattr(value, name))]
    methods = [name for name in methods if callable(getattr(value, name))]
    bases = [
        *(f"builtins.{base.__name__}" for base in value.__mro__[:-1] if base.__module__ == "builtins"),
        *(f"instep.distributed.{name}" for name in instep.distributed.__all__ if name.endswith("Error")),
        "instep.metrics.Metric",
        "ignite.metrics.Metric",
        "torch.utils.data.DataLoader",
    ]
    parts = {
        "bases": [base for base in bases if issubclass(value, tests.find(base))],
        "methods": {name: tests.parameters_of_method(value, name) for name in methods},
        "static": [name for name in methods if not tests.needs_an_instance(value, name)],
        "attributes": [name for name in members if name not in methods],
    }
    called = {"parameters": tests.parameters_of(value)} if inspect.isfunction(value.__init__) else {}
    return called | {key: part for key, part in parts.items() if part}


def pin_names(folder):
    import test_names as tests

    packages = {name: list(importlib.import_module(name).__all__) for name in PACKAGES}
    exported = {f"{p}.{name}": tests.find(f"{p}.{name}") for p, names in packages.items() for name in names}
    public = [*exported, *(f"{module}.{name}" for module in MODULES for name in defined_in(module))]
    names = {name: describe(tests.find(name), tests) for name in [*public, tests.TRAIN_LOADER]}
    # Only train_loader builds it.
    del names[tests.TRAIN_LOADER]["parameters"]
    with tempfile.TemporaryDirectory() as empty:
        assert set(PYTEST) <= tests.offered_by_pytest(empty)
    parts = {"packages": packages, "paths": ignites_paths(exported), "names": names}
    write_json(folder / "names.json", parts | {"commands": tests.commands(), "pytest": PYTEST}, 3)


def pin_results(folder):
    import test_results as tests

    assert len(tests.ROWS) == len(tests.ALL_ROWS), "Two rows of the catalogue have the same name"
    # Many rows have the same data, which is then stored once.
    distinct, inputs = {}, {}
    for name, row in tests.ROWS.items():
        data = row.data()
        inputs[name] = distinct.setdefault(json.dumps(tests.plain(data)), data)
    write_tensors(folder / "inputs.pt.gz", inputs)
    rows = {name: tests.computed(tests.build(name), data) for name, data in inputs.items()}
    write_json(folder / "rows.json", tests.plain(rows), 1)

    wide = {}
    for name, (_, shapes) in tests.WIDE.items():
        cases = [" ".join(map(str, (dtype, *shape))) for dtype in ("float32", "float64") for shape in shapes]
        wide[name] = {case: tests.wide_result(name, case) for case in cases}
    write_json(folder / "wide.json", tests.plain(wide), 2)

    states, continued = {}, {}
    for name in [*tests.ROWS, *tests.OTHERS]:
        first, rest = tests.before_and_after(name, inputs)
        states[name] = tests.state_after(tests.build(name), first)
        continued[name] = tests.computed(tests.build(name), *first, *rest)
    frequency, (loader, batches) = tests.used_frequency(), tests.used_loader()
    states |= {
        "Frequency": frequency.state_dict(),
        "the rate of Frequency": frequency.compute(),
        "EarlyStopping": tests.used_stopper().state_dict(),
        "train_loader": loader.state_dict(),
        "the batches of train_loader": [batch.tolist() for batch in [*batches, *loader]],
    }
    write_tensors(folder / "states.pt.gz", states)
    write_json(folder / "continued.json", tests.plain(continued), 1)


def pin_checkpoint(folder):
    import test_checkpoint as tests

    with tempfile.TemporaryDirectory() as scratch:
        whole, stopped = Path(scratch, "whole"), Path(scratch, "stopped")
        seen = launch(lambda: tests.job(whole, 0), backend="gloo", nprocs=2)
        launch(lambda: tests.job(stopped, 0, tests.STOP), backend="gloo", nprocs=2)
        shutil.copyfile(stopped / f"checkpoint_{tests.STOP}.pt", folder / f"checkpoint_{tests.STOP}.pt")
    write_json(folder / "checkpoint.json", seen, 2)


def pin_examples(folder, checkout):
    """As text files, which no formatter touches. A `py` block is a test that takes the ranks fixture."""
    (folder / "examples").mkdir()
    for page in [checkout / "README.md", *sorted((checkout / "docs").glob("*.md"))]:
        for language, prefix in (("python", ""), ("py", "test_")):
            blocks = re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
            for number, code in enumerate(blocks, 1):
                (folder / "examples" / f"{prefix}{page.stem}-{number}.txt").write_text(code, encoding="utf-8")


def main(checkout):
    if not Path(instep.metrics.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"instep comes from {instep.metrics.__file__}. Install the one in {checkout}.")
    settings = (checkout / "pyproject.toml").read_text(encoding="utf-8")
    folder = Path(__file__).parent / re.findall(r'^version = "(.*)"', settings, re.M)[0]
    if folder.exists():
        sys.exit(f"{folder} exists, and a release is pinned only once.")
    folder.mkdir()
    # The catalogue is the release's own.
    sys.path.insert(0, str(checkout / "tests/support"))
    warnings.filterwarnings("ignore", ".*NaN")
    pin_names(folder)
    pin_results(folder)
    pin_checkpoint(folder)
    pin_examples(folder, checkout)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
