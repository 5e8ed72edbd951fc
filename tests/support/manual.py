"""The pages of the manual, and the code on them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language="python"):
    """The fenced blocks of one language, on a page named from the repository's root."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def script_of(page, path):
    """Writes all the Python of a page to one file, as a reader who copies it would."""
    path.write_text("\n\n".join(blocks(page)), encoding="utf-8")
    return path
