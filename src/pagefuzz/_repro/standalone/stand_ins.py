"""What a script has in place of pagefuzz's own records and decorator."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import make_dataclass
from functools import cache, partial
from typing import Any

KVCache = namedtuple("KVCache", "k v")
struct_type = cache(partial(make_dataclass, "struct", frozen=True))


def struct(**fields: Any) -> Any:
    return struct_type(tuple(sorted(fields)))(**fields)


def declared(**supports: Any) -> Callable[[Any], Any]:
    return lambda adapter: adapter
