"""ignite's file names, and how to know one again."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from string import Formatter
from typing import Any

_VARYING = {"global_step": r" *-?\d+(?:\.\d+)?", "score": r" *(?:-?[\d.]+|-?inf|None) *"}


def default_pattern(
    with_prefix: bool = True,
    with_score: bool = True,
    with_score_name: bool = True,
    with_global_step: bool = True,
) -> str:
    """Returns the default ``filename_pattern``, with or without each of its parts.

    Example:
        >>> from instep.handlers import Checkpoint
        >>> Checkpoint.setup_filename_pattern(with_prefix=False, with_score_name=False)
        '{name}_{global_step}_{score}.{ext}'
    """
    if not (with_score or with_global_step):
        raise ValueError("A file name needs with_score or with_global_step, but both are False")
    if with_score_name and not with_score:
        raise ValueError("with_score_name needs with_score")
    parts = {
        "{filename_prefix}": with_prefix,
        "{name}": True,
        "{global_step}": with_global_step,
        "{score_name}={score}" if with_score_name else "{score}": with_score,
    }
    return "_".join(part for part, is_wanted in parts.items() if is_wanted) + ".{ext}"


@dataclass(frozen=True)
class Naming:
    """The names of one series of files, which differ in step and score alone."""

    pattern: str
    filename_prefix: str
    name: str
    score_name: str | None
    ext: str

    def __post_init__(self) -> None:
        try:
            self.filename(0, 0)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"filename_pattern may use {', '.join([*self._constants(), *_VARYING])}, "
                f"but {self.pattern!r} gives {error!r}"
            ) from None

    def filename(self, step: float | None, score: float | str | None) -> str:
        shown = f"{score:.4f}" if isinstance(score, float) else str(score)
        return self.pattern.format(**self._constants(), global_step=step, score=shown)

    @property
    def basename(self) -> str:
        return f"{self.filename_prefix}_{self.name}" if self.filename_prefix else self.name

    @property
    def series(self) -> str:
        """Such as ``best_model_{global_step}_acc={score}.pt``."""
        return self._spelled(str, "{{{}}}".format)

    def for_final_files(self) -> "Naming":
        """For the file of a run's end, which has no score: ``best_model_last_{global_step}.pt``."""
        pattern = default_pattern(bool(self.filename_prefix), with_score=False, with_score_name=False)
        return replace(self, pattern=pattern, name=f"{self.name}_last", score_name=None)

    def matches(self, filename: str) -> bool:
        return re.fullmatch(self._spelled(re.escape, _VARYING.__getitem__), filename) is not None

    def _constants(self) -> dict[str, Any]:
        # A metric may well be called "val/acc", and that must not name a folder.
        fields = ("filename_prefix", "name", "score_name", "ext")
        return {field: re.sub(r"[/\\\0]", "_", str(getattr(self, field))) for field in fields}

    def _spelled(self, fixed: Callable[[str], str], varying: Callable[[str], str]) -> str:
        text = ""
        for literal, field, spec, conversion in Formatter().parse(self.pattern):
            text += fixed(literal)
            if field in _VARYING:
                text += varying(field)
            elif field is not None:
                placeholder = f"{{{field}{f'!{conversion}' if conversion else ''}:{spec}}}"
                text += fixed(placeholder.format(**self._constants()))
        return text
