"""How large a scenario's logits can be, from its data settings alone. See `Supports.max_logit`."""

import math

from msgspec.structs import replace

from pagefuzz.scenario._formats import FORMATS
from pagefuzz.scenario._geometry import cached_layers
from pagefuzz.scenario._types import Layer, Scenario

# Elements of keys and plain queries are spread evenly over 0.5 to 1.5 in size.
_MEAN_SQUARE, _SQUARE_DEVIATION, _LARGEST_SQUARE = 1.07, 0.58, 2.25
# Vectors come from a table of 2,048, none of whose norms is this many deviations above the mean.
_DEVIATIONS = 5
_COMB_CHANNELS, _COMB_WEIGHT = 10, 2.5
_LARGEST_VALUE = 6.0
# Of the one channel that sets a token scale.
_SCALED_SQUARE = 16.0
# With 16 numbers, a key's two ends and its shift's channel may move this far.
_INT4_ROUNDING = 2.0


def largest_logit(scenario: Scenario) -> float:
    """An upper bound on `abs(scale * dot(q, k))` for any live query and key, and on any sink."""
    layers, data = cached_layers(scenario), scenario.data
    products = data.gain * _spread(scenario) + abs(data.logit_shift)
    sinks = (abs(sink) for layer in layers for sink in layer.sinks or ())
    return max([products * _rounding(scenario), *sinks])


def within_logits(scenario: Scenario, limit: float | None) -> Scenario:
    """Cuts the shift, then the gain, just enough. Sinks are clipped."""
    if limit is None or largest_logit(scenario) <= limit:
        return scenario
    data, spread, room = scenario.data, _spread(scenario), limit / _rounding(scenario)
    # Rounded down to three digits, for whoever reads the fixture.
    gain = min(data.gain, float(f"{0.99 * room / spread:.3g}")) if spread else data.gain
    shift = min(abs(data.logit_shift), max(0, math.ceil(room - gain * spread) - 1))
    layers = tuple(
        replace(each, sinks=each.sinks and tuple(max(-limit, min(s, limit)) for s in each.sinks))
        for each in scenario.layers
    )
    data = replace(data, gain=gain, logit_shift=math.copysign(shift, data.logit_shift) + 0.0)
    return replace(scenario, layers=layers, data=data)


def _rounding(scenario: Scenario) -> float:
    """Rounding to FP8 may add an eighth to a key, and so to a query that is aimed at it."""
    if any(layer.token_scales == "int4" for layer in scenario.layers):
        return _INT4_ROUNDING
    return 1.27 if any(layer.cache_dtype for layer in scenario.layers) else 1.01


def _spread(scenario: Scenario) -> float:
    keys = max(row.kv_len for step in scenario.steps for row in step.rows)
    return max(_layer_spread(scenario, layer, keys) for layer in cached_layers(scenario))


def _layer_spread(scenario: Scenario, layer: Layer, keys: int) -> float:
    """The largest logit at a gain of 1, with no shift."""
    data, dim = scenario.data, layer.head_dim
    if data.queries == "flat":
        return 0.0
    if data.queries == "comb":
        # In a latent cache, the channels that a comb weighs may hold values.
        meets_values = layer.latent and dim - layer.value_dim < _COMB_CHANNELS
        element = max(1.0, _LARGEST_VALUE * data.value_scale * meets_values)
        return _COMB_CHANNELS * _COMB_WEIGHT * element
    square = min(_MEAN_SQUARE + _DEVIATIONS * _SQUARE_DEVIATION / dim**0.5, _LARGEST_SQUARE)
    if layer.token_scales:
        square += _SCALED_SQUARE / (FORMATS[layer.token_scales].block or dim)
    plain = layer.scale * dim * square
    # An aimed query may be twice one key, scaled to outweigh all the others.
    aimed = 2 * square * (0.7 * keys.bit_length() + 2)
    return plain if data.queries == "plain" else max(plain, aimed)
