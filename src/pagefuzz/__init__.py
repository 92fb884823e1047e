"""A differential fuzzer for paged-KV attention.

These names are what an adapter needs. Importing them loads neither torch nor Hypothesis.
"""

from pagefuzz.backends._function import supports
from pagefuzz.backends._indexer import Indexer
from pagefuzz.backends._protocol import Batch, CacheStorage, KVCache, Limits, Model, Unsupported
from pagefuzz.scenario import Layer, Supports

__all__ = [
    "Batch",
    "CacheStorage",
    "Indexer",
    "KVCache",
    "Layer",
    "Limits",
    "Model",
    "Supports",
    "Unsupported",
    "supports",
]
