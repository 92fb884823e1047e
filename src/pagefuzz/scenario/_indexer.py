"""Scenarios whose layers are indexers, which select the keys of sparse attention."""

from typing import TYPE_CHECKING, cast, get_args

from msgspec.structs import replace

from pagefuzz.scenario._features import BY_FIELD
from pagefuzz.scenario._geometry import buffer_tokens, cached_layers, context_limit
from pagefuzz.scenario._types import Layer, ScaledFormat, Scenario, StageCheck

if TYPE_CHECKING:
    from pagefuzz.scenario._supports import Supports

STAGES = get_args(StageCheck)
# The features that an indexer's layer has. It has no others, and one KV head.
INDEXER_FIELDS = ("indexer", *BY_FIELD["indexer"].needs)


def as_indexer(layer: Layer, supports: "Supports") -> Layer:
    """For an indexer, with token scales and the nearest `topk` that it takes."""
    if not (supports.indexer and layer.kv_heads):
        return layer
    wanted = layer.topk or 4
    topk = min(supports.topks or [wanted], key=lambda size: abs(size - wanted))
    kind = layer.token_scales or cast(ScaledFormat, next(iter(supports.token_scales)))
    return replace(layer, indexer=True, topk=topk, token_scales=kind)


def logit_entries(scenario: Scenario) -> int:
    """An indexer has a logit for each query and each position up to the longest context."""
    tokens = [buffer_tokens(step) for step in scenario.steps]
    total = max(tokens) * len(tokens) if scenario.shared_buffers else sum(tokens)
    return total * context_limit(scenario) * len(cached_layers(scenario))
