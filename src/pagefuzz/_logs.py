"""Text from backends and paths, as it goes into files that are committed and shared."""

import re
from typing import Any

import msgspec

_OUR_FRAMES = re.compile(r"pagefuzz/_harness/|backends/_(function|loading)\.py|/contextlib\.py")
_DISPATCH_FRAMES = re.compile(r"/torch/(_ops|_compile|_library/|_dynamo/|autograd/|utils/_)")
_LONGEST_LOG = 4000


def is_ours(text: str) -> bool:
    return bool(_OUR_FRAMES.search(text))


def is_plumbing(filename: str) -> bool:
    """Our frames, and those through which torch only passes a call on."""
    return is_ours(filename) or bool(_DISPATCH_FRAMES.search(filename))


def portable(log: str) -> str:
    """Keeps a file's name and its folder's, and drops the rest of this machine's paths."""
    log = re.sub(r"(?<![\w.])(?:/[\w.+-]+)+/([\w.+-]+/[\w.+-]+)", r"\1", log)
    return escaped(log)[-_LONGEST_LOG:]


def escaped(text: str) -> str:
    """Python reads a byte that is not UTF-8 as a lone surrogate, which no encoder takes."""
    return text.encode(errors="backslashreplace").decode()


def encodable(value: object) -> Any:
    """A record as lists and dicts with all its text `escaped`, ready for JSON or MessagePack."""

    def visit(part: object) -> object:
        if isinstance(part, dict):
            return {visit(key): visit(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [visit(item) for item in part]
        return escaped(part) if isinstance(part, str) else part

    return visit(msgspec.to_builtins(value))
