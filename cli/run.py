"""Runs a Python script on every rank."""

import argparse
import sys
import traceback

from ..distributed import OutOfStepError, launch
from ..distributed.errors import JobExit
from ..distributed.launcher.registry import BACKENDS
from .script import Script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--backend B] [-n N] [--config-file F] script.py [ARGS ...]"
    parser.add_argument(
        "--backend",
        choices=BACKENDS,
        help="by default nccl if there is a GPU, else gloo, or horovod if there is a config file",
    )
    parser.add_argument("-n", "--nprocs", type=int, metavar="N", help="ranks; by default one for each device")
    parser.add_argument("--config-file", metavar="F", help="Horovod's YAML file")
    # As one argument, so that argparse leaves everything after the script's name alone, even a "--".
    parser.add_argument("argv", nargs=argparse.PARSER, metavar="script.py", help="and its own arguments")


def execute(options: argparse.Namespace) -> int:
    try:
        script = Script(options.argv[1:] if options.argv[0] == "--" else options.argv)
    except SyntaxError as error:
        print("".join(traceback.format_exception_only(error)), end="", file=sys.stderr)
        return 1
    try:
        launch(script.run, backend=options.backend, nprocs=options.nprocs, config=options.config_file)
    except JobExit as request:
        return int(request.code or 0)
    except OutOfStepError as error:
        if not isinstance(error.__cause__, SystemExit):
            raise
        # The script asked for this, so its traceback is of no use.
        print("instep run:", str(error).partition("\n\nOn rank ")[0], file=sys.stderr)
        return error.__cause__.code if isinstance(error.__cause__.code, int) else 1
    return 0
