"""Recipe 1's comb queries. Changing a number here changes what stored fixtures mean.

With equal weights and spiky values, each output channel counts keys, but only as many as its
precision tells apart. So each query head weighs one class of keys alone: those whose last few
channels have its pattern of signs. Together, a row's heads and queries count every key.
"""

import numpy as np

from pagefuzz._data.tokens import Ints
from pagefuzz.scenario import Layer

MOST_BITS = 10
# What one channel adds to a logit if its sign matches, and takes from it if not.
TOOTH = 2.5
# Losing one key of this many exceeds the bound. Near 128k keys, the fullest channels hold more.
_KEYS_A_CHANNEL = {"float16": 96, "bfloat16": 32, "float32": 96}


def keys_counted(layer: Layer, dtype: str) -> int:
    """By one head of one query."""
    return _KEYS_A_CHANNEL[dtype] * layer.value_dim


def signs(layer: Layer, dtype: str, seed: int, keys: Ints, q_lens: Ints, from_end: Ints) -> Ints:
    """`[queries, q_heads, channels]` for the last channels: 1, -1, or 0 where it is not needed."""
    bits = np.frexp((keys - 1) // keys_counted(layer, dtype))[1][:, None, None]
    pattern = seed + np.arange(layer.q_heads) * q_lens[:, None] + from_end[:, None]
    channels = np.arange(min(MOST_BITS, layer.head_dim - 1))[::-1]
    chosen: Ints = (1 - 2 * (pattern[..., None] >> channels & 1)) * (channels < bits)
    return chosen
