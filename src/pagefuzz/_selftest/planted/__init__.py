"""Backends with one planted fault each, and correct ones that round differently.

They measure the search, which must know nothing of them. docs/measurements.md has the method.
"""

from pagefuzz._selftest.planted._catalog import by_name, catalog

__all__ = ["by_name", "catalog"]
