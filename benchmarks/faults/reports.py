"""Reads the watchdog's reports out of logs and errors, as a user would."""

import re
from typing import NamedTuple

WAITS, IS_BUSY, IS_SILENT, HAS_FINISHED = "waits", "is in no collective", "is not answering", "has finished"

_HEADING = re.compile(r"instep: ranks? (?:\d+ has|have) (?:been waiting|taken no step) for \d+ s")
_STATES = {
    WAITS: "waits? in",
    IS_BUSY: "(?:is|are) in no collective",
    IS_SILENT: "(?:is|are) not answering",
    HAS_FINISHED: "ha(?:s|ve) finished",
}
_RANKS = r"ranks? (\d+(?:(?:, |-)\d+)*)"
_ROW = re.compile(rf"\s+{_RANKS} +([a-z].*)")
_BLAME = re.compile(f"held up by {_RANKS}")


class Row(NamedTuple):
    """What a report says of one rank."""

    state: str
    iteration: int | None
    place: str | None
    text: str


def headings(text):
    return _HEADING.findall(text)


def blamed(text):
    """The ranks that any report in the text says hold the job up."""
    return {rank for listed in _BLAME.findall(text) for rank in _ranks(listed)}


def tables(text):
    """Each table in the text, as a row for each rank."""
    found, table = [], {}
    for line in [*text.split("\n"), ""]:
        if match := _ROW.match(line):
            table |= dict.fromkeys(_ranks(match[1]), _row(match[2]))
        elif table:
            found.append(table)
            table = {}
    return found


def _ranks(text):
    spans = [span.split("-") for span in text.split(", ")]
    return [rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)]


def _row(text):
    state = next((state for state, words in _STATES.items() if re.match(words, text)), text)
    iteration, place = re.search(r"iteration (\d+)", text), re.search(r"[^\s/]+:\d+ in \S+", text)
    return Row(state, iteration and int(iteration[1]), place and place[0], " ".join(text.split()))
