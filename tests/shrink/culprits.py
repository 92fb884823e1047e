"""Shrinks against a predicate, with no backend."""

import math

from building import eager, layer, pool, replay, row, scenario
from sampling import EVERYTHING

from pagefuzz._shrink.shrink import shrink
from pagefuzz._shrink.trial import Trial
from pagefuzz._verdict import Failure
from pagefuzz.scenario import Data
from pagefuzz.scenario._facts import all_call_facts
from pagefuzz.scenario._supports import refusal
from pagefuzz.scenario._validate import validate

PADDING = row(None, 1, 0, [], [])
# Something of everything. Request 8 has evicted a block of pool 1, and shares a page with 3.
BUSY = scenario(
    eager(
        row(8, 40, 150, [90, 17, 55, 4, 61], [-1, -1, 10, 11, 30, 31, 6, 7, 44, 45]),
        row(None, 0, 0, [], []),
        row(3, 5, 45, [90, 33], [20, 21, 2]),
    ),
    replay(
        row(3, 1, 46, [90, 33], [20, 21, 2]),
        row(8, 1, 151, [90, 17, 55, 4, 61], [-1, -1, 10, 11, 30, 31, 6, 7, 44, 45]),
        row(9, 1, 7, [12], [8]),
        PADDING,
        tokens=8,
        max_q_len=2,
    ),
    replay(row(9, 1, 8, [12], [8]), PADDING, PADDING, PADDING, tokens=8, max_q_len=2),
    layers=[
        layer(id=1, kv_heads=0),
        layer(id=4, q_heads=12, kv_heads=4, head_dim=80, softcap=30.0, scale=0.3, causal=False),
        layer(id=6, q_heads=4, kv_heads=2, head_dim=128, pool=1, window=50, sinks=(1.0,) * 4),
    ],
    pools=[
        pool(page_size=32, pages=100, layout="HND", storage="interleaved"),
        pool(page_size=16, pages=48, pages_per_block=2, scratch_page=46),
    ],
    dtype="bfloat16",
    data=Data(seed=77, queries="flat", values="spiky", gain=4.0, logit_shift=120.0),
    knobs={"splits": 8},
    spare_context=100,
    filler="negative",
    nan_free_pages=True,
    nan_tails=True,
    fused_qkv=True,
    shared_buffers=True,
    long_capture=True,
    overlap=True,
)


def in_a_call(holds):
    """A culprit that is a condition on the facts of one call."""

    def culprit(candidate):
        for step, layer_id, facts in all_call_facts(candidate):
            if holds(facts):
                return Failure(check="output", message="wrong", step=step, layer=layer_id)
        return None

    return culprit


def anywhere(holds):
    """A culprit that, like a crash, has no place."""
    return lambda candidate: Failure(check="crash", message="died") if holds(candidate) else None


def shrunk(culprit, start=BUSY, supports=EVERYTHING):
    """(the smallest scenario, what it needs), having checked each candidate on the way."""
    tried = []

    def fails(candidate):
        validate(candidate)
        assert refusal(supports, candidate) is None
        tried.append(repr(candidate))
        return culprit(candidate)

    assert culprit(start)
    trial = Trial(start, culprit(start), supports, fails, math.inf)
    complete, needs = shrink(trial)
    assert complete
    assert culprit(trial.best) == trial.failure
    assert len(set(tried)) == len(tried)
    return trial.best, set(needs)
