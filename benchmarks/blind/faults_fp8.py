"""Faults in writing to an FP8 cache."""

import torch
from engine import Engine
from torch import Tensor


class SaturatesAt448(Engine):
    """The clamp has e4m3's limit for every format, so an e5m2 cache cuts numbers past 448."""

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        return (new.float() / scale).clamp(-448, 448).to(dtype)


class SubnormalsRoundTowardZero(Engine):
    """Below the smallest normal number, the mantissa is shifted out with no rounding.

    Small values that should round up are stored one step nearer to zero.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        info, scaled = torch.finfo(dtype), new.float() / scale
        step = info.smallest_normal * info.eps
        is_subnormal = scaled.abs() < info.smallest_normal
        scaled = torch.where(is_subnormal, (scaled / step).trunc() * step, scaled)
        return super().quantize(scaled, 1.0, dtype)


class RoundingDropsCarry(Engine):
    """Rounding masks the mantissa, and does not carry into the exponent.

    A normal number that should round up to a power of two is stored as half of it.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        exact, rounded = new.float() / scale, super().quantize(new, scale, dtype).float()
        is_normal = exact.abs() >= torch.finfo(dtype).smallest_normal
        carried = is_normal & (rounded.frexp().exponent > exact.frexp().exponent)
        return torch.where(carried, rounded / 2, rounded).to(dtype)


class RemainderLoopDoesNotSaturate(Engine):
    """A write of more than 64 tokens goes in tiles of 64, and the remainder's loop has no clamp.

    A value past the range in one of those last tokens is stored as NaN or infinity.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        stored = super().quantize(new, scale, dtype)
        if len(new) <= 64:
            return stored
        info, scaled = torch.finfo(dtype), new.float() / scale
        is_remainder = torch.arange(len(new))[:, None, None] >= len(new) // 64 * 64
        overflows = is_remainder & (scaled.abs() > info.max * (1 + info.eps / 4))
        overflow = torch.inf if dtype == torch.float8_e5m2 else torch.nan
        return torch.where(overflows, scaled * overflow, stored.float()).to(dtype)
