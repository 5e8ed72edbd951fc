"""The Markdown that goes into docs/reference/performance.md."""

import sys
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))
from markdown_tables import print_head, print_row

PEERS = "ignite", "torchmetrics", "torcheval"


def figure(value):
    """With three digits, and no exponent."""
    return f"{float(f'{value:.3g}'):,g}"


def print_speed_head():
    times = (f"{name}, ms" for name in ("instep", *PEERS, "Others"))
    print_head("Work", "Updates", *times, "Fastest peer / instep")


def print_speed(row, times):
    medians = {name: figure(1e3 * median(seconds)) for name, seconds in times.items()}
    cells = [medians.pop(name, "") for name in ("instep", *PEERS)]
    cells.append("; ".join(f"{name} {each}" for name, each in medians.items()))
    updates = "" if row.only_compute else f"{row.updates:,}"
    print_row(row, updates, *cells, f"{ratio(times):.2f}" if len(times) > 1 else "")


def fastest_peer(times):
    return min(times.keys() - {"instep"}, key=lambda name: median(times[name]))


def ratio(times):
    """The median of the rounds' own ratios."""
    pairs = zip(times[fastest_peer(times)], times["instep"], strict=False)
    return median(theirs / ours for theirs, ours in pairs)


def print_findings(timed):
    """Takes pairs of a row and its times."""
    raced = [(row, ratio(times), fastest_peer(times)) for row, times in timed if len(times) > 1]
    notes = [f"{row.metric}: {row.note}" for row, _ in timed if row.note] + [
        f"{row.metric} is not compared with {use.library}'s result: {use.unlike}"
        for row, _ in timed
        for use in row.uses[1:]
        if use.unlike
    ]
    print_list("Notes", dict.fromkeys(notes))
    print_list("A peer wins", [f"{row}: {ours:.2f}, to {peer}" for row, ours, peer in raced if ours < 1])
    print_list(
        "Under the floor",
        [f"{row}: {ours:.2f}, for {row.floor}" for row, ours, _ in raced if ours < row.floor],
    )


def print_list(title, items):
    print(f"\n{title}:\n\n" + "\n".join(f"- {item}" for item in items) if items else f"\n{title}: none.")
