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


def off_grid(tokens: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    """Other tokens that a correct write stores as the same numbers, by rounding or saturating."""
    stored = quantized(tokens, dtype, scale)
    bits, exact = stored.view(torch.uint8), stored.float()
    channels = torch.arange(tokens.shape[-1], device=tokens.device)
    neighbours = torch.where(channels % 2 == 0, bits + 1, bits - 1).view(dtype).float()
    past_range = exact * torch.where(channels % 2 == 0, 1.25, 64.0)
    is_largest = exact.abs() == torch.finfo(dtype).max
    moved = torch.where(is_largest, past_range, exact + (neighbours - exact) * 0.375) * scale
    largest = torch.finfo(tokens.dtype).max
    moved = moved.clamp_(-largest, largest).to(tokens.dtype)
    # A write may divide in 16 bits, so what is that close to a tie stays on the grid.
    low, high = (quantized(moved, dtype, scale * (1 + e)) for e in (2**-7, -(2**-7)))
    is_safe = (low.view(torch.uint8) == bits) & (high.view(torch.uint8) == bits) & moved.isfinite()
    return torch.where(is_safe, moved, tokens)


def dequantized(stored: Tensor, scale: float) -> Tensor:
    """The keys or values that stored numbers stand for, in float64."""
    vectors = stored.to(torch.float64, memory_format=torch.contiguous_format)
    if scale != 1:
        vectors = vectors * scale
    return vectors
