"""What may be run on both of two backends."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from pagefuzz._errors import UsageError
from pagefuzz._store.conditions import facts_in
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._worker.messages import BackendInfo
from pagefuzz.scenario import Supports
from pagefuzz.scenario._facts import KNOB_PREFIX

# For these, the larger value is the one that holds of both.
_WIDEST = ("uniform_q_len", "logit_error", "tanh_error", "rounded_sum", "roundings", "fp8_queries")


def common_supports(old: Supports, new: Supports) -> Supports:
    names = (each.name for each in dataclasses.fields(Supports))
    try:
        return Supports(**{x: _common(x, getattr(old, x), getattr(new, x)) for x in names})
    except ValueError as error:
        cause = f"the two backends take no scenario in common ({error}). They differ in"
        raise UsageError("\n  ".join([f"{cause}:", *differences(old, new)])) from None


def _common(name: str, old: Any, new: Any) -> Any:
    if old is None or new is None or old == new:
        return new if old is None else old
    if name == "knobs":
        # Each backend ignores the knobs that it lacks.
        merged = old | new | {x: _common(x, old[x], new[x]) for x in old.keys() & new.keys()}
        return {knob: values for knob, values in merged.items() if values}
    if isinstance(old, Mapping):
        return {**old, **new} | {x: _common(x, old[x], new[x]) for x in old.keys() & new.keys()}
    if name == "compiles_on":
        return {*old, *new}
    if isinstance(old, int | float):
        return max(old, new) if name in _WIDEST else min(old, new)
    return [each for each in new if each in old]


def differences(old: Supports, new: Supports) -> Iterator[str]:
    for name in (each.name for each in dataclasses.fields(Supports)):
        if name != "compiles_on" and getattr(old, name) != getattr(new, name):
            yield f"{name}: {getattr(old, name)} -> {getattr(new, name)}"


def off_limits(ledger: Ledger, sides: list[BackendInfo], common: Supports) -> list[Defect]:
    """What is unsafe on either side is run on neither, and no canary can lift that."""
    names, found = tuple(side.name for side in sides), dict[str, Defect]()
    for side in sides:
        # Where a scenario leaves a knob out, this side has a value that the other lacks.
        knobs = side.supports.knobs.items()
        unknown = {KNOB_PREFIX + x for x, own in knobs if own[:1] != common.knobs.get(x, ())[:1]}
        for each in ledger.defects:
            if each.applies_to(side) and each.is_unsafe_on(side.device):
                when = tuple(x for x in found.get(each.id, each).when if not facts_in(x) & unknown)
                everywhere = replace(each, versions="", torch_versions="", architectures=())
                forbidden = replace(everywhere, never_run=True, canary=None)
                found[each.id] = replace(forbidden, backends=names, when=when)
    return list(found.values())
