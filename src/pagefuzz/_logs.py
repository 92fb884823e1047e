"""Tracebacks as they go into fixtures, which are committed and shared."""

import re

_OUR_FRAMES = re.compile(r"pagefuzz/_harness/|backends/_function\.py|/contextlib\.py")
_LONGEST_LOG = 4000


def is_ours(text: str) -> bool:
    return bool(_OUR_FRAMES.search(text))


def portable(log: str) -> str:
    """Keeps a file's name and its folder's, and drops the rest of this machine's paths."""
    return re.sub(r"(?<![\w.])(?:/[\w.+-]+)+/([\w.+-]+/[\w.+-]+)", r"\1", log)[-_LONGEST_LOG:]
