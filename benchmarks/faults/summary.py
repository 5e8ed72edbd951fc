"""The campaign's results, as the tables of docs/reference/reliability.md."""

import sys
from pathlib import Path

from plan import FAULTS, LAUNCHERS
from plan_of_saves import SAVE_FAULTS, SAVINGS

sys.path.append(str(Path(__file__).resolve().parents[1]))
from markdown_tables import print_head, print_row

_COLUMNS = (
    "Trials",
    "Passed",
    "With a report",
    "Resumed on another size",
    "Longest time to end",
    "Most steps lost",
)


def print_summary(verdicts, of_saves):
    kinds = SAVE_FAULTS if of_saves else FAULTS
    by_kind = {kind: [each for each in verdicts if each.trial.kind == kind] for kind in kinds}
    _print_table("Fault", by_kind | {"all": verdicts})
    if of_saves:
        ways = [saving.way for saving in SAVINGS]
        _print_table(
            "Saves", {way: [each for each in verdicts if each.trial.saving.way == way] for way in ways}
        )
    else:
        by_launcher = {name: [each for each in verdicts if each.trial.launcher == name] for name in LAUNCHERS}
        _print_table("Launcher", by_launcher)
    print()


def _print_table(title, rows):
    print_head(title, *_COLUMNS)
    for name, row in rows.items():
        if row:
            passed = sum(not verdict.breaches for verdict in row)
            reported = sum(verdict.was_reported for verdict in row)
            resized = sum(verdict.trial.resume_size != verdict.trial.size for verdict in row)
            seconds = max(verdict.seconds_to_end for verdict in row)
            steps = max(verdict.steps_lost for verdict in row)
            print_row(name, len(row), passed, reported, resized, f"{seconds:.1f} s", steps)
