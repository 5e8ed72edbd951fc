"""Prints Horovod's config file as lines for the shell to evaluate."""

import argparse
import os
import shlex
import sys
import warnings

from ..distributed import horovod_env
from ..distributed.horovod_config.table import BY_FLAG, CONTROLLER_FLAGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [horovodrun's flags]"
    parser.add_argument("file", metavar="FILE", help="the YAML file that horovodrun --config-file takes")
    flags = parser.add_argument_group("horovodrun's flags, which beat the file")
    for flag in CONTROLLER_FLAGS:
        flags.add_argument(f"--{flag}", action="store_const", const=True, help="overrides controller")
    for flag, setting in BY_FLAG.items():
        option, about = f"--{flag.replace('_', '-')}", f"sets {setting.variable}"
        if setting.is_switch:
            flags.add_argument(option, action="store_const", const=True, help=about)
        else:
            flags.add_argument(option, metavar="VALUE", help=about)


def execute(options: argparse.Namespace) -> int:
    overrides = {flag: getattr(options, flag) for flag in (*BY_FLAG, *CONTROLLER_FLAGS)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        variables = horovod_env(options.file, **overrides)
    for warning in caught:
        print(f"instep horovod-env: warning: {warning.message}", file=sys.stderr)
    lines = "".join(f"export {name}={shlex.quote(text)}\n" for name, text in sorted(variables.items()))
    # A file name keeps its bytes, whatever the encoding of the terminal.
    sys.stdout.buffer.write(os.fsencode(lines))
    return 0
