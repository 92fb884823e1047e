"""Guesses that the kernel did the right thing, but kept some of its numbers in 16 bits."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from pagefuzz._diagnosis.key_search import prefix_sums
from pagefuzz._diagnosis.row import FailedRow
from pagefuzz._diagnosis.variant import Floats, Guess, rounded
from pagefuzz._verdict import Diagnosis

LOST_PRECISION = "lost_precision"
# In multiples of the bound. One wrong key puts a head that aims at it far past the second.
_NOISE = (0.25, 32)
# The cosine at which a guess leaves half of the error.
_PARALLEL = 0.87
# How often noise may be taken for a wrong key.
_CHANCE = 1e-3


def rounded_logits(row: FailedRow) -> Iterator[Guess]:
    """Rounding is exact, so these fit as closely as any other guess."""
    correct, scale, own = row.correct, row.layer.scale, row.call.inputs.dtype
    for dtype in (torch.bfloat16,) if own == torch.bfloat16 else (torch.float16, torch.bfloat16):
        name = str(dtype).removeprefix("torch.")
        variants = [
            *(replace(correct, roundings=each) for each in ((dtype, None), (None, dtype))),
            replace(correct, roundings=(dtype, dtype)),
            replace(correct, q=rounded(correct.q * scale, dtype) / scale),
            replace(correct, q=rounded(correct.q * scale, dtype) / scale, roundings=(None, dtype)),
        ]
        for variant in variants:
            what = "its logits" if any(variant.roundings) else "its scaled query"
            text = f"lost precision in 16 bits, by rounding {what} to {name}"
            yield Guess(variant, LOST_PRECISION, text)


def rounded_sums(row: FailedRow) -> Diagnosis | None:
    """The order of a sum is not known, so this goes by how the errors are spread."""
    # The bound allows a few roundings, and a sum has at most one for each key.
    worst, most = row.errors[:, :-1].max(1), row.visible[0].sum() / row.call.supports.roundings
    is_even = np.mean(worst > _NOISE[0]) > 0.9 and worst.max() < min(_NOISE[1], most)
    if row.layer.cache_dtype or len(worst) < 2 or not is_even or _may_be_wrong_weights(row):
        return None
    text = "is a little off, like every other head, as when sums lose precision in 16 bits"
    return row.diagnosis(LOST_PRECISION, text)


def _may_be_wrong_weights(row: FailedRow) -> bool:
    """Those leave the output a sum of the values, and noise does not."""
    weights, values, _ = row.correct.softmax(0, row.channels)
    keys, channels = values.shape
    exact = weights @ values
    error = row.out[0, row.channels] - exact
    if keys >= channels:
        # Some sum of so many values fits anything, so try moving weight to a part, or to a key.
        to_parts = prefix_sums(weights[:, None] * (values - exact))[1:-1]
        to_keys = row.kv.values(int(row.correct.v_heads[0]), row.channels) - exact
        by_chance = np.sqrt(2 * np.log(len(to_keys) / _CHANCE) / channels)
        return _is_along(error, to_parts, _PARALLEL) or _is_along(error, to_keys, by_chance)
    rest = error - np.linalg.lstsq(values.T, error, rcond=None)[0] @ values
    return bool(np.linalg.norm(rest) < np.linalg.norm(error) * (1 - keys / channels) ** 0.5 / 2)


def _is_along(error: Floats, moves: Floats, least_cosine: float) -> bool:
    cosines = moves @ error / (np.linalg.norm(moves, axis=1) * np.linalg.norm(error))
    return bool((np.abs(cosines) > least_cosine).any())
