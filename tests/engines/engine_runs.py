"""Engines for the tests, and short ways to search them."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from pagefuzz._engines.protocol import Setup
from pagefuzz._engines.search import EngineSearch
from pagefuzz._settings import Settings
from pagefuzz.scenario import Layer

HERE = Path(__file__).parent
BROKEN = f"{HERE / 'broken_transformers.py'}:Broken"
FLAGS = ("--page-size", "4", "--max-batch-tokens", "61")
LAYER = Layer(id=0, q_heads=4, kv_heads=2, head_dim=32, scale=32**-0.5)

needs_transformers = pytest.mark.skipif(
    not any(Path(find_spec("transformers").origin).parent.glob("generation/*/cache_allocators")),
    reason="this release of transformers batches in another way",
)


def setup_of(*flags, layers=(LAYER,)):
    return Setup(dtype="bfloat16", layers=layers, flags=flags)


def searched(session, folder, setup, **settings):
    """One setup, so that a test does not rest on which layers a seed draws."""
    search = EngineSearch(session, Settings(seed=1, regressions=str(folder), **settings), False)
    search._setups.draw = lambda rng: setup
    list(search.run())
    return search.report
