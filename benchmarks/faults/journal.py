"""What a rank notes as it runs. Each note goes to the file at once, so a killed rank loses none."""

import json
import time
from types import SimpleNamespace


class Journal:
    def __init__(self, folder, rank):
        self._path = folder / f"rank-{rank}.jsonl"

    def write(self, topic, **facts):
        with self._path.open("a") as file:
            file.write(json.dumps({"topic": topic, "time": time.time(), **facts}) + "\n")


def read(folder, topic):
    """All ranks' notes on that topic, by rank and then by time."""
    return [
        SimpleNamespace(rank=int(path.stem.removeprefix("rank-")), **note)
        for path in sorted(folder.glob("rank-*.jsonl"))
        # The last line is empty, or was cut short by a kill.
        for note in map(json.loads, path.read_text().split("\n")[:-1])
        if note["topic"] == topic
    ]
