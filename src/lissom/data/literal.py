"""Telling a text on the command line from a path, which may be mistyped."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from lissom.data import folders, hub, tables, text_files

_SUFFIXES = (
    text_files.TEXT_SUFFIXES | tables.TABLE_SUFFIXES | folders.PHOTO_SUFFIXES | {".gz", ".xls", ".zip"}
)
_ROOTED = re.compile(r"(\.{1,2}|~|[A-Za-z]:)[/\\]\S|\\\\\w|/[^\s/]+/\S")
_MOST_WORDS_IN_A_NAME = 3


def is_literal_text(data: object) -> bool:
    """Whether this is a text itself. One that looks like a path is taken for one, even if mistyped."""
    if not isinstance(data, str) or os.path.exists(data):  # noqa: PTH110 - Path.exists fails on a long text
        return False
    return not (hub.is_hub(data) and " " not in data.partition("/")[0]) and not _looks_like_a_path(data)


def _looks_like_a_path(text: str) -> bool:
    if not text.strip(" /\\") or "\n" in text or "://" in text or len(text) > 1000:
        return False
    parts = re.split(r"[/\\]", text)
    are_names = all(len(part.split()) <= _MOST_WORDS_IN_A_NAME for part in parts)
    has_suffix = Path(text).suffix.lower() in _SUFFIXES
    is_rooted = bool(_ROOTED.match(text))
    if (are_names and (has_suffix or is_rooted or not parts[-1])) or (is_rooted and has_suffix):
        return True
    if len(parts) > 1 and os.path.isdir("/".join(parts[:-1])):  # noqa: PTH112 - any length
        return True
    if len(parts) > 1 and os.path.isdir(parts[0]) and (are_names or has_suffix):  # noqa: PTH112
        return True
    # A typo in the name of something that is here.
    here = [path.name for path in Path().glob("*") if has_suffix or path.is_dir()]
    return (are_names or has_suffix) and bool(get_close_matches(parts[0], here, cutoff=0.9))
