"""Guesses that the cache's numbers were decoded wrongly: with other scales, or as another type."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

import torch

from pagefuzz._diagnosis.evidence import Evidence
from pagefuzz._diagnosis.reading import Guess, Reading
from pagefuzz._diagnosis.scales import MARGIN
from pagefuzz.scenario._geometry import cache_scales
from pagefuzz.scenario._types import CacheDType

_SCALES = ("k_scale", "v_scale")


def wrong_cache_scales(evidence: Evidence) -> Guess | None:
    """Says only what every pair of scales that fits agrees on."""
    layer, due = evidence.layer, cache_scales(evidence.layer)

    def using(k_scale: float, v_scale: float) -> Reading:
        scale = layer.scale * k_scale / due[0]
        return replace(evidence.truth, scale=scale, gain=v_scale / due[1])

    names = [_named_scales(evidence, half) for half in range(2)]
    fits = {pair: evidence.fit(using(*pair)) for pair in product(*names) if pair != due}
    pairs = [pair for pair, fit in fits.items() if fit and fit == max(fits.values())]
    if not pairs:
        return None
    used = dict(enumerate(pairs[0]))
    if any(evidence.fit(using(used[0] * MARGIN**side, used[1])) for side in (-1, 1)):
        del used[0]
    wrong = {
        half: scale
        for half, scale in used.items()
        if scale != due[half] and all(pair[half] == scale for pair in pairs)
    }
    if not wrong:
        return Guess(using(*pairs[0]))
    kind = "wrong_scale"
    if not layer.cache_dtype:
        scales = " and ".join(f"its {_SCALES[half]} of {wrong[half]:g}" for half in wrong)
        text = f"applied {scales} to a cache that is not quantized"
    elif set(wrong.values()) == {1}:
        scales = " and ".join(f"its {_SCALES[half]} of {due[half]:g}" for half in wrong)
        kind, text = "option_ignored", f"ignored {scales}"
    else:
        text = "used " + ", and ".join(
            f"a {_SCALES[half]} of {scale:g}{names[half][scale]}, not {due[half]:g}"
            for half, scale in wrong.items()
        )
    return Guess(using(*pairs[0]), kind, text)


def _named_scales(evidence: Evidence, half: int) -> dict[float, str]:
    """A scale that has two sources is given no name."""
    layer, field = evidence.layer, _SCALES[half]
    own = getattr(layer, field)
    sources = [(getattr(layer, _SCALES[1 - half]), f" (its {_SCALES[1 - half]})")]
    sources += [(own**2, " (applied twice)"), (1 / own, " (the inverse)")]
    sources += [
        (getattr(other, field), f" (layer {other.id}'s)")
        for other in evidence.call.inputs.layers
        if other.shares_cache is None
    ]
    names = {own: "", 1.0: ""}
    for scale, name in sources if layer.cache_dtype else ():
        names[scale] = "" if scale in names else name
    return names


def wrong_cache_types(evidence: Evidence) -> Iterator[Guess]:
    layer, own = evidence.layer, evidence.own
    if not layer.cache_dtype or not evidence.affords(len(own.slots) * evidence.call.slot_elements):
        return
    stored = evidence.call.inputs.vectors[layer.id].stored(own.k, own.v)
    for name in set(get_args(CacheDType)) - {layer.cache_dtype}:
        k, v = (
            half.view(getattr(torch, name)).float() * scale
            for half, scale in zip(stored, cache_scales(layer), strict=True)
        )
        text = f"read its {layer.cache_dtype} cache as {name}"
        yield Guess(evidence.holding(k, v), "wrong_layout", text)
