"""Makes a link of each public name in backticks, and warns of names that do not exist."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from api_pages import public_objects
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.transforms.post_transforms import SphinxPostTransform
from sphinx.util import logging

# A dotted name, which may be called: Accuracy, Metric.compute, world(), Every(minutes=30).
NAME = re.compile(r"([A-Za-z_]\w*(?:\.\w+)*)(?:\(.*\))?")

logger = logging.getLogger(__name__)


class Names:
    """The public objects, and the paths under which Sphinx knows them."""

    def __init__(self, config: Config, documented: Container[str]) -> None:
        objects = public_objects(config)
        self.prefixes = tuple(f"{package}." for package in config.api_packages)
        self.by_name = {path.rpartition(".")[2]: value for path, value in objects.items()}
        self.paths = {id(value): path for path, value in objects.items()}
        self.documented = documented

    def find(self, name: str) -> str | None:
        """Its path, or None if there is nothing to link to. LookupError if it should exist but does not."""
        first, _, rest = name.partition(".")
        if f"{name}.".startswith(self.prefixes):
            try:
                value = pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise LookupError(name) from error
            return name if name in self.documented else self.paths.get(id(value))
        value = self.by_name.get(first)
        if value is None:
            return None
        if not rest:
            return self.paths[id(value)]
        return self.find_member(value, rest.partition(".")[0]) if inspect.isclass(value) else None

    def find_member(self, cls: type, member: str) -> str:
        """A member that has no entry, such as an attribute, leads to the class that describes it."""
        bases = {self.paths[id(base)]: base for base in cls.__mro__ if id(base) in self.paths}
        for path, base in bases.items():
            if f"{path}.{member}" in self.documented:
                return f"{path}.{member}"
            if re.search(rf"^\s+{member}:", base.__doc__ or "", re.MULTILINE):
                return path
        if hasattr(cls, member) or member in inspect.get_annotations(cls):
            return self.paths[id(cls)]
        raise LookupError(member)

    def find_in_docstring(self, name: str, class_name: str | None) -> str | None:
        """There, single backticks are a reference, so it must exist. It may be a member of the class."""
        if name.partition(".")[0] in {"instep", *self.by_name}:
            return self.find(name)
        if class_name in self.by_name:
            return self.find_member(self.by_name[class_name], name)
        raise LookupError(name)


class LinkNames(SphinxPostTransform):
    """Gives each reference its full path. Sphinx then makes the link, if that path has an entry."""

    default_priority = 8  # Before MyST and Sphinx resolve references.

    def run(self, **_: Any) -> None:
        names = Names(self.config, self.env.domains["py"].objects)
        for reference in self.document.findall(pending_xref):
            if (reference.get("refdomain"), reference["reftype"]) == ("py", "obj"):
                find = partial(names.find_in_docstring, class_name=reference.get("py:class"))
                reference["reftarget"] = path_of(reference["reftarget"], find, reference) or ""
        if not self.document["source"].endswith(".md"):
            return
        # Markdown has one kind of backticks, so there any literal may be a name.
        for literal in list(self.document.findall(nodes.literal)):
            if is_within(literal, nodes.title | nodes.reference | pending_xref):
                continue
            if path := path_of(literal.astext(), names.find, literal):
                target = {"refdomain": "py", "reftype": "obj", "reftarget": path}
                literal.replace_self(pending_xref("", literal.deepcopy(), **target))


def path_of(text: str, find: Callable[[str], str | None], location: nodes.Node) -> str | None:
    match = NAME.fullmatch(text)
    try:
        return find(match[1]) if match else None
    except LookupError:
        logger.warning("`%s` is not a public name of instep", text, location=location)
        return None


def is_within(node: nodes.Node | None, kinds: Any) -> bool:
    return node is not None and (isinstance(node, kinds) or is_within(node.parent, kinds))


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_post_transform(LinkNames)
    return {"parallel_read_safe": True}
