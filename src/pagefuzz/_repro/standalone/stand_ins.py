"""What a script has in place of pagefuzz's own records and decorator, under the same names."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import make_dataclass
from functools import cache, partial
from typing import Any

struct_type = cache(partial(make_dataclass, "struct", frozen=True))


class struct:
    def __new__(cls, **fields: Any) -> Any:
        return struct_type(tuple(sorted(fields)))(**fields)


Batch = Bucket = Layer = Limits = Model = Pool = Row = struct


class KVCache(namedtuple("KVCache", "k v")):
    def load(self, pages: Any, slots: Any, k: Any, v: Any) -> None:
        self.k[pages, slots], self.v[pages, slots] = k, v

    def read(self) -> Any:
        return self


def supports(**declared: Any) -> Callable[[Any], Any]:
    return lambda adapter: adapter
