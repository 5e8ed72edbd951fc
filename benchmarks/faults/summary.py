"""The campaign's results, as the tables of docs/reliability.md."""

from plan import FAULTS, LAUNCHERS

_COLUMNS = (
    "Trials",
    "Passed",
    "With a report",
    "Resumed on another size",
    "Longest time to end",
    "Most steps lost",
)


def print_summary(verdicts):
    by_kind = {kind: [each for each in verdicts if each.trial.kind == kind] for kind in FAULTS}
    _print_table("Fault", by_kind | {"all": verdicts})
    by_launcher = {name: [each for each in verdicts if each.trial.launcher == name] for name in LAUNCHERS}
    _print_table("Launcher", by_launcher)
    print()


def _print_table(title, rows):
    print(f"\n| {title} | {' | '.join(_COLUMNS)} |")
    print("|---" * (1 + len(_COLUMNS)) + "|")
    for name, row in rows.items():
        if row:
            passed = sum(not verdict.breaches for verdict in row)
            reported = sum(verdict.was_reported for verdict in row)
            resized = sum(verdict.trial.resume_size != verdict.trial.size for verdict in row)
            seconds = max(verdict.seconds_to_end for verdict in row)
            steps = max(verdict.steps_lost for verdict in row)
            print(f"| {name} | {len(row)} | {passed} | {reported} | {resized} | {seconds:.1f} s | {steps} |")
