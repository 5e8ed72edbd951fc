"""A seeded campaign of faults in the example job, on real processes. It needs Linux.

    python benchmarks/faults --trials 100 --seed 0

Each trial runs the job into one fault, resumes it, and checks both runs. The exit status is 1 if any
promise was broken. The files of such a trial are kept, and --only repeats it.
"""

import argparse
import shutil
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

from campaign import Campaign
from plan import FAULTS, draw

from instep.distributed.launcher.registry import launcher_for

LAUNCHERS = ("gloo", "horovod", "torchrun")


def parse():
    parser = argparse.ArgumentParser(
        "faults", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="N", help="run just the trials with these numbers"
    )
    parser.add_argument("--launchers", nargs="+", choices=LAUNCHERS, help="by default all that are installed")
    parser.add_argument("--folder", help="an existing folder in which the trials' files go")
    options = parser.parse_args()
    if options.trials < 1:
        parser.error(f"--trials must be at least 1, got {options.trials}")
    no_horovod = launcher_for("horovod").missing(2)
    if options.launchers is None:
        options.launchers = [name for name in LAUNCHERS if name != "horovod" or not no_horovod]
        if no_horovod:
            print(f"No trial runs on Horovod. {no_horovod}")
    elif "horovod" in options.launchers and no_horovod:
        parser.error(no_horovod)
    return options


def print_summary(verdicts):
    print("\n| Fault | Trials | Passed | Resumed on another size | Longest time to end | Most steps lost |")
    print("|---|---|---|---|---|---|")
    rows = {kind: [verdict for verdict in verdicts if verdict.trial.kind == kind] for kind in FAULTS}
    for kind, row in (rows | {"all": verdicts}).items():
        if row:
            passed = sum(not verdict.breaches for verdict in row)
            resized = sum(verdict.trial.resume_size != verdict.trial.size for verdict in row)
            seconds = max(verdict.seconds_to_end for verdict in row)
            steps = max(verdict.steps_lost for verdict in row)
            print(f"| {kind} | {len(row)} | {passed} | {resized} | {seconds:.1f} s | {steps} |")
    launchers = Counter(verdict.trial.launcher for verdict in verdicts)
    print("\nLaunchers: " + ", ".join(f"{name} {count}" for name, count in launchers.items()))


def main():
    options, start = parse(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="instep-faults-", dir=options.folder)).resolve()
    campaign, verdicts = Campaign(folder), []
    for number in options.only or range(options.trials):
        verdict = campaign.run(draw(options.seed, number, options.launchers))
        verdicts.append(verdict)
        print(f"{number:4} {'BROKEN' if verdict.breaches else 'ok':6} {verdict.trial}", flush=True)
        for breach in verdict.breaches:
            print(textwrap.indent(breach, " " * 12))

    print_summary(verdicts)
    print(f"Seed {options.seed}, {time.monotonic() - start:.0f} s")
    if any(verdict.breaches for verdict in verdicts):
        sys.exit(f"Promises were broken. The journals, logs and checkpoints are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
