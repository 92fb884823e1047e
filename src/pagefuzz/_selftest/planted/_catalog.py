"""What is known of each planted backend. The types need no torch; `catalog()` imports it."""

import importlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

from pagefuzz._spelling import did_you_mean
from pagefuzz.backends._protocol import AdapterMistake
from pagefuzz.backends._registry import PLANTED_PREFIX

T = TypeVar("T", bound=type)
P = ParamSpec("P")
R = TypeVar("R")
Step = Callable[Concatenate[Any, P], R]

# A fault's family is that of its module. The self-test runs them in this order.
FAMILIES = {
    "_reports": "public reports",
    "_unowned": "unowned memory",
    "_graphs": "stale graph state",
    "_tiles": "head sizes, groups, tiles",
    "_padding": "padding and empty rows",
    "_page_tables": "page tables",
    "_integers": "narrow integers",
    "_merging": "split-KV, LSE and merging",
    "_masks": "masks and windows",
    "_options": "options",
    "_logits": "extreme logits",
    "_strides": "strides",
    "_state": "state from an earlier call",
    "_layers": "layers and shared caches",
    "_latent": "MLA",
    "_trees": "trees and custom masks",
    "_spans": "bidirectional spans",
    "_sparse": "selections and right edges",
    "_indexer": "indexers",
    "_fp8": "FP8",
    "_token_scales": "token scales",
    "_formats": "head scales, blocks, 4 bits",
    "_rotary": "rotary embeddings",
    "_ranks": "context parallelism",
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
# A mask that hides too little may be none at all.
WIDER_MASK = ("saw_masked_keys", "option_ignored")
STALE_LENGTHS = ("stale_metadata", *WIDER_MASK, *MISPLACED)
# A write that goes elsewhere is also missing from its own slot.
MISWRITTEN = ("stray_write", "wrong_write")
# As `supports`, for a backend that writes padding tokens.
SCRATCH = {"scratch_page": True}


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


# By name: the class, the diagnoses that can be true of it, and the rest of its declaration.
_DECLARED: dict[str, tuple[Any, Iterable[str], dict[str, Any]]] = {}


def fault(name: str, kinds: Iterable[str] = (), **fields: Any) -> Callable[[T], T]:
    """Registers a class, whose docstring says in one sentence what it does.

    `fields` are those of `Threshold`, `hangs`, and `supports`, which has changes to the class's
    own. Glue goes on the registered backend that it `wraps`, or else on `Base`.
    """

    def declare(adapter: T) -> T:
        assert name not in _DECLARED, name
        _DECLARED[name] = adapter, kinds, fields
        return adapter

    return declare


def patch(
    step: Step[P, R], kinds: Iterable[str] = (), split: int | None = None, **fields: Any
) -> Callable[[Step[P, R]], type]:
    """Registers the class of the function's `self`, with the function in place of `step`.

    The fault has the function's name, with hyphens.
    """

    def declare(function: Step[P, R]) -> type:
        members = {"__module__": function.__module__, "__doc__": function.__doc__, "split": split}
        base = get_type_hints(function)["self"]
        adapter = type(function.__name__, (base,), {**members, step.__name__: function})
        return fault(function.__name__.replace("_", "-"), kinds, **fields)(adapter)

    return declare


def catalog() -> dict[str, Planted]:
    """By name, in the order of the families, with the correct backends last."""
    for module in FAMILIES:
        importlib.import_module(f"{__package__}.{module}")
    order, entries = list(FAMILIES.values()), map(_entry, _DECLARED)
    return {e.name: e for e in sorted(entries, key=lambda e: (order.index(e.family), e.name))}


def _entry(name: str) -> Planted:
    adapter, kinds, fields = _DECLARED[name]
    module, sizes = adapter.__module__.rpartition(".")[2], fields.keys() & vars(Threshold())
    return Planted(
        name=PLANTED_PREFIX + name,
        summary=" ".join((inspect.getdoc(adapter) or "").split()),
        family=None if name.startswith("correct-") else FAMILIES[module],
        kinds=tuple(kinds),
        threshold=Threshold(**{size: fields[size] for size in sizes}),
        cuda_only="wraps" in fields or "cpu" not in _assembled(name).supports.devices,
        wraps=fields.get("wraps"),
        hangs=fields.get("hangs", False),
    )


def _assembled(name: str) -> Any:
    from pagefuzz._selftest.planted._glue import assembled

    adapter, _, fields = _DECLARED[name]
    return assembled(adapter, fields.get("wraps"), fields.get("supports", {}))


def by_name(name: str) -> Any:
    """Raises ImportError if the backend wraps a library that is not installed."""
    if name not in (known := catalog()):
        hint = did_you_mean(name, known) or "."
        raise AdapterMistake(f"no such planted backend{hint} `pagefuzz selftest` shows them all")
    return _assembled(name.removeprefix(PLANTED_PREFIX))
