"""Faults in the write to an FP8 cache, for values off its grid or past its range."""

import torch
from engine import Engine
from torch import Tensor


def cast_without_saturation(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    """What rounds past the largest number becomes infinity in e5m2, and NaN in e4m3."""
    info = torch.finfo(dtype)
    top_binade = 2.0 ** (int(info.max).bit_length() - 1)
    overflows = scaled.abs() > info.max + top_binade * info.eps / 2
    special = scaled * (torch.inf if dtype == torch.float8_e5m2 else torch.nan)
    return torch.where(overflows, special, scaled.clamp(-info.max, info.max)).to(dtype)


class OverflowLosesItsSign(Engine):
    """The branch for a magnitude past the range returns the largest code without the sign bit.

    A negative outlier is stored as the largest positive number.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        scaled, largest = new.float() / scale, torch.finfo(dtype).max
        return torch.where(scaled.abs() > largest, largest, scaled).to(dtype)


class SubnormalsAreTruncated(Engine):
    """The conversion shifts a subnormal's mantissa into place without rounding it.

    Values below the smallest normal number, once scaled, go towards zero.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        scaled, info = new.float() / scale, torch.finfo(dtype)
        step = info.smallest_normal * info.eps
        truncated = (scaled / step).trunc() * step
        scaled = torch.where(scaled.abs() < info.smallest_normal, truncated, scaled)
        return super().quantize(scaled, 1.0, dtype)


class RoundingDoesNotCarry(Engine):
    """The mantissa is rounded on its own, and saturates where it should carry into the exponent.

    A value that should round up to a power of two is stored one step lower.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        scaled, info = new.float() / scale, torch.finfo(dtype)
        mantissa, exponent = torch.frexp(scaled)
        top = 1 - info.eps / 2
        capped = mantissa.clamp(-top, top) * torch.exp2(exponent.float())
        scaled = torch.where(scaled.abs() >= info.smallest_normal, capped, scaled)
        return super().quantize(scaled, 1.0, dtype)


class BulkWriteDoesNotSaturate(Engine):
    """Steps of 512 tokens or more use a vectorized write, whose conversion does not saturate.

    An outlier in a large prefill is stored as NaN or infinity.
    """

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        if len(new) < 512:
            return super().quantize(new, scale, dtype)
        return cast_without_saturation(new.float() / scale, dtype)
