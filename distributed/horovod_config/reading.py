"""Reads a YAML file, or a mapping, as entries that know where they came from."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ...common.optional import require

_MOST_BYTES = 128 * 1024
_MOST_LEVELS = 8
_MOST_DIGITS = 100


class Entry(NamedTuple):
    place: str
    key: str
    value: object
    unquoted: str | None = None
    """The value as it was written, where YAML has made a number of it."""


class Section(NamedTuple):
    """Unlike a dict, it keeps a repeated key. It is read on demand, since an alias can make it endless."""

    entries: Iterable[Entry]

    def __repr__(self) -> str:
        return "{...}"


def read(config: object) -> Section:
    if config is None:
        return Section(())
    if isinstance(config, Mapping):
        return Section(_entries_of_mapping(config))
    if isinstance(config, str | os.PathLike):
        return _YamlFile(os.fsdecode(config)).read()
    raise TypeError(f"config must be the path of a YAML file, a mapping or None, got {config!r}")


def _entries_of_mapping(mapping: Mapping[object, object]) -> Iterator[Entry]:
    for key, value in mapping.items():
        inner = Section(_entries_of_mapping(value)) if isinstance(value, Mapping) else value
        yield Entry("config", str(key), inner)


class _YamlFile:
    """Works on YAML's tree of nodes, which has line numbers, and builds nothing but plain values."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._yaml = require("yaml", feature="Reading Horovod's config file", install="pip install pyyaml")

    def read(self) -> Section:
        with open(self._path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"{self._path}: a config file has at most {_MOST_BYTES // 1024} KiB")
        root = self._compose(data)
        if root is None or (content := self._value(root)) is None:
            return Section(())
        if not isinstance(content, Section):
            raise ValueError(f"{self._place(root.start_mark)}: expected sections such as 'params:'")
        return content

    def _compose(self, data: bytes) -> Any:
        yaml, depth = self._yaml, 0
        try:
            # Composing recurses, and parsing does not.
            for event in yaml.parse(data, yaml.SafeLoader):
                depth += isinstance(event, yaml.CollectionStartEvent)
                depth -= isinstance(event, yaml.CollectionEndEvent)
                if depth > _MOST_LEVELS:
                    raise ValueError(f"{self._place(event.start_mark)}: nested too deeply for a config file")
            return yaml.compose(data, yaml.SafeLoader)
        except yaml.reader.ReaderError as error:
            raise ValueError(
                f"{self._path}: cannot be read as text at position {error.position} ({error.reason}). "
                "Save it as UTF-8."
            ) from None
        except yaml.MarkedYAMLError as error:
            mark, problem = error.problem_mark, ", ".join(filter(None, (error.context, error.problem)))
            # It comes with text that was copied from a web page, and nobody can see it.
            if (position := mark.buffer.find("\xa0")) >= 0:
                line = mark.buffer.count("\n", 0, position) + 1
                problem += f". Line {line} has a no-break space. Replace it with a plain one."
            raise ValueError(f"{self._place(mark)}: not valid YAML: {problem}") from None

    def _entries(self, mapping: Any) -> Iterator[Entry]:
        for key, node in mapping.value:
            place, value = self._place(key.start_mark), self._value(node)
            if key.id != "scalar":
                raise ValueError(f"{place}: a key must be a name, got a {key.id}")
            yield Entry(place, key.value, value, node.value if type(value) in (int, float) else None)

    def _value(self, node: Any) -> object:
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if (node.id, kind) == ("mapping", "map"):
            return Section(self._entries(node))
        if (node.id, kind) == ("sequence", "seq"):
            return [self._value(item) if item.id == "scalar" else ... for item in node.value]
        if node.id == "scalar" and (kind in ("str", "timestamp") or len(node.value) > _MOST_DIGITS):
            return node.value
        if node.id == "scalar" and kind in ("null", "bool", "int", "float"):
            try:
                return self._yaml.constructor.SafeConstructor().construct_object(node)
            except (ValueError, LookupError):
                return node.value
        raise ValueError(f"{self._place(node.start_mark)}: expected a plain value, got the tag {node.tag}")

    def _place(self, mark: Any) -> str:
        return f"{self._path}, line {mark.line + 1}"
