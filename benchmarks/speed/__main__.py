"""Every metric of instep beside ignite, torchmetrics and torcheval, on the same data in one run."""

import argparse
import sys

import report
import torch
from row import LARGE, SMALL
from table import all_rows, missing_from
from timing import prepare_process, time_row


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose name has one of these texts")
    parser.add_argument("--size", choices=[SMALL, LARGE], help="the rows of this size")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def main():
    options = parse_options()
    rows = all_rows(options.device)
    if missing := missing_from(rows):
        sys.exit(f"These metrics have no row: {', '.join(missing)}")
    rows = [row for row in rows if any(text in str(row) for text in options.only)]
    rows = [row for row in rows if options.size in (None, row.size)]
    if not rows:
        sys.exit("No row has such a name")

    prepare_process()
    clock = "CPU time" if options.device == "cpu" else "by the clock"
    print(f"torch {torch.__version__} on {options.device}, one thread, {clock}, {options.rounds} rounds")
    timed = []
    # Small rows come first, since a program that has only those never loads Numba.
    for size in SMALL, LARGE:
        if of_this_size := [row for row in rows if row.size == size]:
            print(f"\n### {size.capitalize()} batches")
            report.print_speed_head()
        for row in of_this_size:
            times = time_row(row, options.device, options.rounds)
            report.print_speed(row, times)
            timed.append((row, times))
            if size == SMALL and "numba" in sys.modules:
                sys.exit(f"{row} has loaded Numba, which a small row must not")
    report.print_findings(timed)


if __name__ == "__main__":
    main()
