"""Faults in FP8 cache writes, which need values off the grid or past the range."""

import torch
from engine import Engine
from torch import Tensor


class HighByteOfHalf(Engine):
    """An e5m2 number is made by taking the high byte of a float16, which truncates.

    Shows in an e5m2 cache, for a value that should round away from zero.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        if dtype != torch.float8_e5m2:
            return super().quantize(new, scale, dtype)
        largest = torch.finfo(dtype).max
        half = (new.float() / scale).clamp(-largest, largest).half()
        return (half.view(torch.int16) & -256).view(torch.float16).to(dtype)


class BulkWriteDoesNotSaturate(Engine):
    """Steps of 1,024 tokens or more take a vectorized write, whose conversion does not saturate.

    Shows when such a step has a value past the range, which is stored as NaN or infinity.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        if len(new) < 1024:
            return super().quantize(new, scale, dtype)
        scaled, info = new.float() / scale, torch.finfo(dtype)
        # Spelled out, since whether torch's own cast saturates depends on its version.
        if dtype == torch.float8_e4m3fn:
            scaled = torch.where(scaled.abs() > info.max + 16, torch.nan, scaled)
        return scaled.to(dtype)


class RoundingCarryLost(Engine):
    """The mantissa is rounded apart from the exponent, and its carry is masked off.

    Shows for a value that should round up to a power of two: 1.97 is stored as 1, not 2.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        rounded, info = super().quantize(new, scale, dtype).float(), torch.finfo(dtype)
        # A value within the rounding error of the division is still on the grid.
        is_below = (new.float() / scale).abs() < rounded.abs() * (1 - 2**-7)
        is_power = (torch.frexp(rounded).mantissa.abs() == 0.5) & (rounded.abs() > info.tiny)
        return torch.where(is_below & is_power, rounded / 2, rounded).to(dtype)


class SaturationDropsSign(Engine):
    """A value whose magnitude is past the range returns the largest code before its sign is set.

    Shows for a negative value past the range, which is stored as the largest positive number.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        scaled, largest = new.float() / scale, torch.finfo(dtype).max
        # The test follows the rounding, so it starts half a step above the largest number.
        limit = largest + (16 if dtype == torch.float8_e4m3fn else 4096)
        return torch.where(scaled.abs() > limit, largest, scaled.clamp(-largest, largest)).to(dtype)
