"""What is known of each planted backend. The types need no torch; `catalog()` imports it."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from pagefuzz.backends._registry import PLANTED_PREFIX

T = TypeVar("T", bound=type)

_MODULES = (
    "sources",
    "unowned",
    "graphs",
    "tiles",
    "padding",
    "page_tables",
    "integers",
    "merging",
    "masks",
    "options",
    "splits",
    "windows",
    "empty_rows",
    "logits",
    "strides",
    "state",
    "layers",
    "latent",
    "trees",
    "alibi",
    "fp8",
    "shared_caches",
    "cascade",
    "races",
    "libraries",
    "correct",
)

# A slot that a row does not own may hold NaN.
FOREIGN = ("read_foreign_slots", "nan_leak")
# A row that reads other slots in place of its own also misses those.
MISPLACED = (*FOREIGN, "missed_keys")
# The wrong page may also be one of the row's own.
WRONG_PAGES = (*MISPLACED, "counted_twice", "saw_masked_keys")
# A write that goes elsewhere is also missing from its own slot.
MISWRITTEN = ("stray_write", "wrong_write")


class Family(StrEnum):
    SOURCES = "public reports"
    UNOWNED = "unowned memory"
    GRAPHS = "stale graph state"
    TILES = "head sizes, groups, tiles"
    PADDING = "padding"
    PAGE_TABLES = "page tables"
    INTEGERS = "narrow integers"
    MERGING = "LSE and merging"
    MASKS = "masks"
    OPTIONS = "dropped options"
    SPLITS = "split-KV"
    WINDOWS = "windows"
    EMPTY_ROWS = "empty rows"
    LOGITS = "extreme logits"
    STRIDES = "strides"
    STATE = "state from an earlier call"
    LAYERS = "per-layer layouts"
    LATENT = "MLA"
    TREES = "trees and custom masks"
    ALIBI = "ALiBi"
    FP8 = "FP8"
    SHARED_CACHES = "shared caches"
    CASCADE = "cascade"
    RACES = "hangs and races"


@dataclass(frozen=True, kw_only=True)
class Threshold:
    """The smallest case that shows a fault. A length that its condition lacks is None."""

    steps: int = 1
    rows: int = 1
    q_len: int | None = None
    kv_len: int | None = None


@dataclass(frozen=True, kw_only=True)
class Planted:
    """A correct backend has no family. `kinds` are the diagnoses that can be true of a fault."""

    name: str
    summary: str
    family: Family | None = None
    kinds: tuple[str, ...] = ()
    threshold: Threshold = Threshold()
    cuda_only: bool = False
    # The registered backend whose kernel it calls, if any.
    wraps: str | None = None
    hangs: bool = False


_ENTRIES: dict[str, tuple[Planted, Callable[[], type]]] = {}


def register(entry: Planted, build: Callable[[], type]) -> None:
    assert entry.name not in _ENTRIES, entry.name
    _ENTRIES[entry.name] = (entry, build)


def fault(
    name: str,
    family: Family | None,
    kinds: Iterable[str] = (),
    *,
    hangs: bool = False,
    **threshold: int,
) -> Callable[[T], T]:
    """Registers a class, whose docstring says in one sentence what it does."""

    def declare(adapter: T) -> T:
        entry = Planted(
            name=PLANTED_PREFIX + name,
            summary=summary_of(adapter),
            family=family,
            kinds=tuple(kinds),
            threshold=Threshold(**threshold),
            cuda_only="cpu" not in adapter.supports.devices,  # type: ignore[attr-defined]
            hangs=hangs,
        )
        register(entry, lambda: adapter)
        return adapter

    return declare


def correct(name: str) -> Callable[[T], T]:
    return fault(f"correct-{name}", None)


def summary_of(documented: object) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def catalog() -> dict[str, Planted]:
    """By name, in the order of the families, with the correct backends last."""
    for module in _MODULES:
        importlib.import_module(f"{__package__}._{module}")
    order = [*Family, None]
    entries = (entry for entry, _ in _ENTRIES.values())
    return {e.name: e for e in sorted(entries, key=lambda e: (order.index(e.family), e.name))}


def load(name: str) -> type:
    return _ENTRIES[name][1]()
