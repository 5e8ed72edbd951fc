"""Sphinx's configuration. `make docs` builds the site into build/docs."""

import sys
from importlib.metadata import version as installed_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).with_name("_site")))

project = "instep"
release = installed_version("instep")

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "api_pages",
    "name_links",
]

# Each name in their __all__ gets a page, and so does each name of a module that is listed there.
api_packages = ["instep.metrics", "instep.handlers", "instep.distributed", "instep.testing"]
# Public, but in no __all__.
api_extras = [
    "instep.metrics.exact",
    "instep.metrics.inputs",
    "instep.metrics.EpochMetricWarning",
    "instep.metrics.reinit__is_reduced",
    "instep.metrics.sync_all_reduce",
    "instep.testing.ranks.Ranks",
]
# Users are handed these objects, so their constructors are not shown.
api_not_constructed = ["instep.distributed.Group", "instep.testing.ranks.Ranks"]

default_role = "py:obj"
myst_heading_anchors = 4
autosummary_generate = False
autodoc_typehints = "none"
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"
smartquotes_action = "D"  # Quotes stay straight, since readers copy the values between them.

html_theme = "furo"
html_title = f"instep {release}"
html_static_path = ["_site/style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False
