"""What earlier runs left in a folder. Only the rank that writes looks."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from .naming import Naming
from .stores import zip_format as file_format
from .stores.zip_format import DamagedFileError, Label


@dataclass
class Survey:
    """The files that are named like one series.

    Attributes:
        own: Those that a Checkpoint like this one wrote, oldest first.
        unlabelled: The names of those that ignite wrote, oldest first. They are read, but never removed.
        damage: What is wrong with each damaged file.
        later: Those of ``own`` that are ahead of this run, and so not this run's to remove.
    """

    folder: Path
    own: list[Label] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    damage: dict[str, str] = field(default_factory=dict)
    later: list[str] = field(default_factory=list)

    def is_intact(self, filename: str) -> bool:
        try:
            file_format.check(self.folder / filename)
        except DamagedFileError as error:
            self.damage[filename] = str(error)
        return filename not in self.damage


def survey(folder: Path, naming: Naming, mode: str | None) -> Survey:
    found = Survey(folder)
    for path in sorted(folder.iterdir(), key=lambda path: _in_number_order(path.name)):
        if not (naming.matches(path.name) and path.is_file()):
            continue
        try:
            label = file_format.read_label(path)
        except DamagedFileError as error:
            found.damage[path.name] = str(error)
            continue
        if label is None:
            found.unlabelled.append(path.name)
        elif (label.series, label.filename, label.mode) == (naming.series, path.name, mode):
            found.own.append(label)
    found.own.sort(key=lambda label: label.serial)
    if "{global_step}" not in naming.series:
        found.unlabelled.sort(key=lambda name: (folder / name).stat().st_mtime_ns)
    return found


def _in_number_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
