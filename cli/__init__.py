"""The `instep` command."""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from . import doctor, horovod_env, run

_COMMANDS = {"run": run, "horovod-env": horovod_env, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="instep", description="Runs scripts on Gloo, NCCL, Horovod, XLA or threads.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"instep {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about, allow_abbrev=False))
    options = parser.parse_args(argv)
    try:
        return _COMMANDS[options.command].execute(options)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        message = str(error).rstrip()
        if isinstance(error, OSError) and error.filename is not None:
            message = f"{error.filename}: {error.strerror}"
        print(f"instep {options.command}: error: {message}", file=sys.stderr)
        return 1


def _version() -> str:
    try:
        return version("instep")
    except PackageNotFoundError:
        return "(run from a path, and not installed)"
