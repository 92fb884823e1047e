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


def with_token_scales(tokens: Tensor, kind: str, spread: bool = False) -> Tensor:
    """Nearby vectors that a cache of `kind` holds exactly, at a scale of absmax / its largest.

    A scale is the nearest power of two. With `spread`, it is from half of that to twice as much,
    so that a kernel which takes another vector's scale, or only its exponent, is wrong.
    """
    largest, bits = (127, 7) if kind == "int8" else (448, 9)
    size, channel = tokens.float().abs().max(-1, keepdim=True)
    fraction, exponent = torch.frexp(size)
    exponent -= (fraction == 0.5).int()
    draw = (tokens > 0).sum(-1, keepdim=True)
    # An int8 number leaves bfloat16 no bits for a scale's fraction.
    has_fraction = spread and (kind != "int8" or tokens.dtype != torch.bfloat16)
    if spread:
        exponent += draw % 2 - 1 if has_fraction else draw % 3 - 1
    # Within float16, and above the floor that kernels put under a scale.
    scale = ((exponent.clamp(bits - 19, 15) - bits + 127) << 23).view(torch.float32)
    if has_fraction:
        scale = scale * (1 + draw // 2 % 4 / 4)
    numbers = (tokens / scale).clamp(-largest, largest)
    numbers = numbers.round() if kind == "int8" else numbers.to(torch.float8_e4m3fn).float()
    numbers.scatter_(-1, channel, tokens.gather(-1, channel).sign().float() * largest)
    vectors = (numbers * scale).to(tokens.dtype)
    # A subnormal may be inexact, and an integer has no negative zero.
    return vectors * (vectors == numbers * scale) + 0.0


def off_scaled_grid(tokens: Tensor, kind: str) -> Tensor:
    """As `off_grid`, for tokens from `with_token_scales`. Each vector keeps its scale."""
    largest = 127 if kind == "int8" else 448
    # On a GPU the division is not exact, and the scale has few bits.
    scale = (tokens.float().abs().amax(-1, keepdim=True) / largest).bfloat16().float()
    numbers = tokens / scale
    if kind == "int8":
        channels = torch.arange(tokens.shape[-1], device=tokens.device)
        moved = ((numbers + torch.where(channels % 2 == 0, 0.375, -0.375)) * scale).to(tokens.dtype)
        is_safe = (moved / scale - numbers).abs() < 0.45
    else:
        moved = (off_grid(numbers, torch.float8_e4m3fn, 1.0) * scale).to(tokens.dtype)
        near = (quantized(moved / scale, torch.float8_e4m3fn, 1 + e) for e in (2**-7, -(2**-7)))
        is_safe = (next(near).float() == numbers) & (next(near).float() == numbers)
    return torch.where(is_safe & (numbers.abs() < largest), moved, tokens)


def dequantized(stored: Tensor, scale: float) -> Tensor:
    """The keys or values that stored numbers stand for, in float64."""
    vectors = stored.to(torch.float64, memory_format=torch.contiguous_format)
    if scale != 1:
        vectors = vectors * scale
    return vectors
