"""Runs a program whose ranks are forks of it. New interpreters would spend most of a test on imports.

    python forking.py MODULE,... PROGRAM ARGUMENTS

The modules are imported first, and PROGRAM is a script or "instep". Each test that uses this also runs the
program once as a user does.
"""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

from instep.cli import main
from instep.distributed.launcher.job import Job

SLOW_IMPORTS = "torch._dynamo", "instep.handlers", "instep.metrics"


def forking(*modules):
    """What stands between ``python`` and the program."""
    return [__file__, ",".join([*SLOW_IMPORTS, *modules])]


def run_with_forks(program, *arguments):
    with mock.patch.object(Job.__init__, "__defaults__", (None, "fork")):
        if program == "instep":
            sys.exit(main(arguments))
        sys.argv[:] = program, *arguments
        sys.path.insert(0, str(Path(program).resolve().parent))
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    for module in sys.argv[1].split(","):
        importlib.import_module(module)
    run_with_forks(*sys.argv[2:])
