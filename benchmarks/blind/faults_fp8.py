"""FP8 writes that round or saturate wrongly."""

import torch
from engine import Engine
from torch import Tensor


class HighByte(Engine):
    """An E5M2 value is made by keeping the high byte of a float16, which rounds towards zero."""

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        if dtype != torch.float8_e5m2:
            return super().quantize(new, scale, dtype)
        largest = torch.finfo(dtype).max
        half = (new.float() / scale).clamp(-largest, largest).half()
        return (half.view(torch.int16) & -256).view(torch.float16).to(dtype)


class LostCarry(Engine):
    """The software E4M3 cast rounds the mantissa, and drops its carry into the exponent."""

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        rounded = super().quantize(new, scale, dtype)
        if dtype != torch.float8_e4m3fn:
            return rounded
        exact, result = new.float() / scale, rounded.float()
        is_normal = exact.abs() >= torch.finfo(dtype).smallest_normal
        carried = is_normal & (result.frexp().exponent > exact.frexp().exponent)
        return torch.where(carried, result / 2, result).to(dtype)


class SharedLimit(Engine):
    """Both formats saturate at E4M3's largest value, 448."""

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        return (new.float() / scale).clamp(-448, 448).to(dtype)


class BulkCast(Engine):
    """From 256 tokens a vectorized cast is used, which gives NaN where it should saturate."""

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        rounded = super().quantize(new, scale, dtype)
        if len(new) < 256:
            return rounded
        # Half a step past the largest value, a number no longer rounds down to it.
        overflow = 464 if dtype == torch.float8_e4m3fn else 61440
        overflows = (new.float() / scale).abs() > overflow
        return rounded.float().masked_fill(overflows, torch.nan).to(dtype)
