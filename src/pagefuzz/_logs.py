"""Tracebacks as they go into fixtures, which are committed and shared."""

import re

_OUR_FRAMES = re.compile(r"pagefuzz/_harness/|backends/_(function|registry)\.py|/contextlib\.py")
_DISPATCH_FRAMES = re.compile(r"/torch/(_ops|_compile|_library/|_dynamo/|autograd/|utils/_)")
_LONGEST_LOG = 4000


def is_ours(text: str) -> bool:
    return bool(_OUR_FRAMES.search(text))


def is_plumbing(filename: str) -> bool:
    """Our frames, and those through which torch only passes a call on."""
    return is_ours(filename) or bool(_DISPATCH_FRAMES.search(filename))


def portable(log: str) -> str:
    """Keeps a file's name and its folder's, and drops the rest of this machine's paths."""
    return re.sub(r"(?<![\w.])(?:/[\w.+-]+)+/([\w.+-]+/[\w.+-]+)", r"\1", log)[-_LONGEST_LOG:]
