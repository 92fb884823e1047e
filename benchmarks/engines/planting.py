"""Patches one fault into an engine, as it starts: --fault=NAME."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

FAULTS: dict[str, tuple[Any, str, Callable[..., Any]]] = {}


def replaces(owner: Any, name: str) -> Callable[..., Any]:
    """The fault is called with the real function, and then with its arguments."""
    return lambda fault: FAULTS.setdefault(fault.__name__, (owner, name, fault))


class Planting:
    """Comes before the engine among a class's bases."""

    @classmethod
    def sort_flags(cls, flags):
        applied, notes = super().sort_flags([x for x in flags if not x.startswith("--fault=")])
        return [*applied, *(x for x in flags if x.startswith("--fault="))], notes

    def __init__(self, setup):
        for flag in setup.flags:
            if flag.startswith("--fault="):
                plant(*FAULTS[flag.removeprefix("--fault=")])
        flags = tuple(x for x in setup.flags if not x.startswith("--fault="))
        super().__init__(replace(setup, flags=flags))


def plant(owner, name, fault):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: fault(real, *arguments, **named))
