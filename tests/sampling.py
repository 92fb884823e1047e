"""Seeded samples of scenarios, drawn as the search draws them."""

from itertools import islice

from hypothesis import HealthCheck, settings

from pagefuzz import Supports
from pagefuzz.strategies._costs import BUDGETS
from pagefuzz.strategies._scenarios import seeded_scenarios

EVERY_FEATURE = {
    "head_dim_pairs": [(192, 128)],
    "graphs": True,
    "window": True,
    "non_causal": True,
    "softcap": True,
    "sinks": True,
    "tolerates": ["nan_free_pages", "nan_tails", "negative_entries"],
    "knobs": {"splits": [1, 2, 8]},
}
EVERYTHING = Supports(**EVERY_FEATURE)
# Features that change the operands of a call, on top of the rest.
WITH_OPERANDS = Supports(
    **EVERY_FEATURE,
    latent_dims=[(72, 64)],
    cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
    token_scales=["int8", "float8_e4m3fn"],
    context_parallel=True,
    rotary=["neox", "interleaved", "partial"],
    chunk=True,
    window_right=True,
    sparse=True,
    alibi=True,
    masks=["tree", "custom"],
    shared_cache=True,
)


def sample(supports, count, device="cpu", key="tests", keep=lambda scenario: True):
    drawn = seeded_scenarios(key, supports or Supports(), BUDGETS[device])
    return list(islice(filter(keep, drawn), count))


def is_small(scenario):
    """Cheap enough for the literal oracle, or for hundreds of edits."""
    rows = [row for step in scenario.steps for row in step.rows]
    heads = sum(layer.q_heads for layer in scenario.layers)
    slots = max(pool.pages * pool.page_size for pool in scenario.pools)
    return (
        len(rows) <= 24
        and sum(row.kv_len for row in rows) <= 1500
        and heads <= 24
        and slots <= 4096
    )


def seeded(examples):
    """Settings for a property test that runs the same examples every time."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
