"""A seeded campaign of faults in the example job, on real processes. It needs Linux.

    python benchmarks/faults --trials 200 --seed 0 --xla-python PATH
    python benchmarks/faults --saves --trials 72 --seed 0

Each trial runs the job into one fault, resumes it, and checks both runs. The exit status is 1 if any
promise was broken. The files of such a trial are kept, and --only repeats it.
"""

import argparse
import re
import shutil
import sys
import tempfile
import textwrap
import time
from contextlib import closing
from pathlib import Path

import plan
import plan_of_saves
from buckets import why_no_server
from campaign import Campaign
from interpreter import has_xla
from plan import LAUNCHERS
from summary import print_summary
from torchrun import why_no_hosts

from instep.distributed.launcher.registry import launcher_for


def parse():
    parser = argparse.ArgumentParser(
        "faults", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="N", help="run just the trials with these numbers"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--saves", action="store_true", help="the trials of sharded, background and remote saves"
    )
    choice.add_argument("--launchers", nargs="+", choices=LAUNCHERS, help="by default all that can run")
    parser.add_argument(
        "--xla-python", default=sys.executable, metavar="PATH", help="a Python with torch-xla and instep"
    )
    parser.add_argument("--folder", help="an existing folder in which the trials' files go")
    options = parser.parse_args()
    if options.trials < 1:
        parser.error(f"--trials must be at least 1, got {options.trials}")
    if options.saves:
        if obstacle := why_no_server():
            parser.error(f"No trial can save to a store, since {obstacle}")
        return options
    obstacles = {name: obstacle_to(name, options) for name in options.launchers or LAUNCHERS}
    for name, obstacle in obstacles.items():
        if obstacle and (options.launchers or (name == "xla" and options.xla_python != sys.executable)):
            parser.error(f"No trial can run on {name}: {obstacle}")
        if obstacle:
            print(f"No trial runs on {name}: {obstacle}")
    options.launchers = [name for name, obstacle in obstacles.items() if not obstacle]
    return options


def obstacle_to(launcher, options):
    if launcher == "horovod":
        return launcher_for("horovod").missing(2)
    if launcher == "hosts":
        return why_no_hosts()
    if launcher == "xla" and not has_xla(options.xla_python):
        return f"{options.xla_python} is not a Python with torch-xla. Name one with --xla-python."
    return None


def draw(options, number):
    if options.saves:
        return plan_of_saves.draw(options.seed, number)
    return plan.draw(options.seed, number, options.launchers)


def without_tracebacks(text):
    """The trial's files have them."""
    return re.sub(r'(?m)^  File ".*\n(?:    .*\n)*', "", text)


def main():
    options, start = parse(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="instep-faults-", dir=options.folder)).resolve()
    verdicts = []
    with closing(Campaign(folder, options.xla_python)) as campaign:
        for number in options.only or range(options.trials):
            began = time.monotonic()
            verdict = campaign.run(draw(options, number))
            verdicts.append(verdict)
            outcome = "BROKEN" if verdict.breaches else "ok"
            print(f"{number:4} {outcome:6} {time.monotonic() - began:3.0f} s  {verdict.trial}")
            for breach in verdict.breaches:
                print(textwrap.indent(without_tracebacks(breach), " " * 12))
            sys.stdout.flush()

    print_summary(verdicts, options.saves)
    print(f"Seed {options.seed}, {time.monotonic() - start:.0f} s")
    if any(verdict.breaches for verdict in verdicts):
        sys.exit(f"Promises were broken. The journals, logs and checkpoints are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
