"""What is known of each planted backend. The types need no torch; `catalog()` imports it."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pagefuzz._spelling import did_you_mean
from pagefuzz.backends._protocol import AdapterMistake
from pagefuzz.backends._registry import PLANTED_PREFIX

T = TypeVar("T", bound=type)

# A fault's family is that of its module. The self-test runs them in this order.
FAMILIES = {
    "_sources": "public reports",
    "_wrong_glue": "public reports",
    "_unowned": "unowned memory",
    "_graphs": "stale graph state",
    "_tiles": "head sizes, groups, tiles",
    "_padding": "padding",
    "_page_tables": "page tables",
    "_integers": "narrow integers",
    "_merging": "LSE and merging",
    "_masks": "masks",
    "_options": "dropped options",
    "_splits": "split-KV",
    "_windows": "windows",
    "_empty_rows": "empty rows",
    "_logits": "extreme logits",
    "_strides": "strides",
    "_state": "state from an earlier call",
    "_layers": "per-layer layouts",
    "_latent": "MLA",
    "_trees": "trees and custom masks",
    "_alibi": "ALiBi",
    "_fp8": "FP8",
    "_shared_caches": "shared caches",
    "_cascade": "cascade",
    "_races": "hangs and races",
    "_correct": None,
}

# A slot that a row does not own may hold NaN.
FOREIGN = ("read_foreign_slots", "nan_leak")
# A row that reads other slots in place of its own also misses those.
MISPLACED = (*FOREIGN, "missed_keys")
# The wrong page may also be one of the row's own.
WRONG_PAGES = (*MISPLACED, "counted_twice", "saw_masked_keys")
# A write that goes elsewhere is also missing from its own slot.
MISWRITTEN = ("stray_write", "wrong_write")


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
    family: str | None = None
    kinds: tuple[str, ...] = ()
    threshold: Threshold = Threshold()
    cuda_only: bool = False
    # The registered backend whose kernel it calls, if any.
    wraps: str | None = None
    hangs: bool = False


_ENTRIES: dict[str, tuple[Planted, type, Mapping[str, Any]]] = {}


def fault(
    name: str,
    kinds: Iterable[str] = (),
    *,
    hangs: bool = False,
    wraps: str | None = None,
    supports: Mapping[str, Any] | None = None,
    **threshold: int,
) -> Callable[[T], T]:
    """Registers a class, whose docstring says in one sentence what it does.

    With `wraps`, the class is glue for that registered backend, and `supports` has the fields of
    `Supports` that it needs beyond the plainest.
    """

    def declare(adapter: T) -> T:
        module = adapter.__module__.rpartition(".")[2]
        entry = Planted(
            name=PLANTED_PREFIX + name,
            summary=" ".join((inspect.getdoc(adapter) or "").split()),
            family=None if name.startswith("correct-") else FAMILIES[module],
            kinds=tuple(kinds),
            threshold=Threshold(**threshold),
            cuda_only=bool(wraps) or "cpu" not in adapter.supports.devices,  # type: ignore[attr-defined]
            wraps=wraps,
            hangs=hangs,
        )
        assert entry.name not in _ENTRIES, entry.name
        _ENTRIES[entry.name] = entry, adapter, supports or {}
        return adapter

    return declare


def correct(name: str, **wrapping: Any) -> Callable[[T], T]:
    return fault(f"correct-{name}", **wrapping)


def catalog() -> dict[str, Planted]:
    """By name, in the order of the families, with the correct backends last."""
    for module in FAMILIES:
        importlib.import_module(f"{__package__}.{module}")
    order = list(FAMILIES.values())
    entries = (entry for entry, *_ in _ENTRIES.values())
    return {e.name: e for e in sorted(entries, key=lambda e: (order.index(e.family), e.name))}


def by_name(name: str) -> type:
    """Raises ImportError if the backend wraps a library that is not installed."""
    from pagefuzz._selftest.planted._glue import on_library

    if name not in catalog():
        hint = did_you_mean(name, catalog()) or "."
        raise AdapterMistake(f"no such planted backend{hint} `pagefuzz selftest` shows them all")
    entry, adapter, supports = _ENTRIES[name]
    return on_library(adapter, entry.wraps, supports) if entry.wraps else adapter
