"""Between keys and values and the numbers that a cache stores for them."""

import torch
from torch import Tensor


def quantized(tokens: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """As a cache of `dtype` holds them: for FP8, divided by the scale, and saturated."""
    if dtype.itemsize > 1:
        return tokens
    largest = torch.finfo(dtype).max
    # On a GPU, torch would multiply by a number's reciprocal, and so round some ties otherwise.
    divisor = tokens.new_full((), scale, dtype=torch.float32)
    return (tokens.float() / divisor).clamp_(-largest, largest).to(dtype)


def dequantized(stored: Tensor, scale: float) -> Tensor:
    """The keys or values that stored numbers stand for, in float64."""
    vectors = stored.to(torch.float64, memory_format=torch.contiguous_format)
    if scale != 1:
        vectors = vectors * scale
    return vectors
