"""Backends with one planted fault each, and correct ones that round differently.

They measure the search, which must know nothing of them. docs/measurements.md has the method.
"""

from pagefuzz._selftest.planted._catalog import catalog, load
from pagefuzz._spelling import did_you_mean
from pagefuzz.backends._protocol import AdapterMistake


def by_name(name: str) -> type:
    """Raises ImportError if the backend wraps a library that is not installed."""
    if name not in catalog():
        hint = did_you_mean(name, catalog()) or "."
        raise AdapterMistake(f"no such planted backend{hint} `pagefuzz selftest` shows them all")
    return load(name)
