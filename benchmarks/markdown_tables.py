"""Prints Markdown tables, a row at a time."""


def print_head(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
