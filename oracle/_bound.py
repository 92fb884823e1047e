"""How far from the exact answer a correct kernel may be. docs/reference/checks.md derives it."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

FLOAT32_ROUNDING = 2.0**-24
Number = TypeVar("Number", float, Tensor)


class Reference(NamedTuple):
    """Exact answers in float64, and the largest error allowed in each element."""

    out: Tensor
    lse: Tensor
    out_bound: Tensor
    lse_bound: Tensor


def logit_rounding(head_dim: int, largest_product: Number) -> Number:
    """δ: the error of a dot product summed in float32, given max(scale·|q|·|k|)."""
    # Roundings to nearest partly cancel. Tensor cores truncate each product, and those add up.
    return largest_product * float((2 * head_dim**0.5 + head_dim / 2) * FLOAT32_ROUNDING)


def fp8_logit_error(head_dim: int) -> float:
    """As a share of max(scale·|q|·|k|): a quarter of the most that Hopper's FP8 sums can lose."""
    return head_dim / 2 * 2.0**-14


def lse_error(delta: Number) -> Number:
    return 2 * delta + 0.002  # for an approximate exp and log


def rounding_units(dtype: torch.dtype) -> tuple[float, float]:
    """The relative error of a weight that is rounded to `dtype`, and its absolute error."""
    unit = max(torch.finfo(dtype).eps / 2, 2**-20)  # in float32, for an approximate exp
    underflow = unit * torch.finfo(dtype).tiny
    return unit, underflow


def bounded(
    weights: Tensor,
    v: Tensor,
    lse: Tensor,
    keys: Tensor,
    delta: Tensor,
    dtype: torch.dtype,
    v_scale: float | Tensor = 1.0,
    rounded_sum: bool = False,
    zero_points: bool = False,
    roundings: int = 4,
    in_fp8: bool = False,
) -> Reference:
    """`weights` is `[..., queries, keys]`; `lse`, `keys` and `delta` are `[..., queries, 1]`."""
    unit, underflow = rounding_units(dtype)
    out, magnitude = weights @ v, v.abs()
    rounding = torch.add(roundings * unit, keys, alpha=FLOAT32_ROUNDING) * weights
    rounding.add_(weights.clamp(max=underflow), alpha=2)
    if zero_points:
        # A kernel may sum the unsigned numbers and their zero points apart, and subtract last.
        out_bound = rounding @ (v - 2 * v.amin(-1, keepdim=True).clamp(max=0))
    else:
        out_bound = rounding @ magnitude
    spread = (weights @ magnitude.square_()).addcmul_(out, out, value=2**-48 - 1).clamp_(min=0)
    out_bound.addcmul_(delta.clamp(max=600).sinh_(), spread.sqrt_())  # sinh overflows at 710
    out_bound.add_(torch.as_tensor(v_scale, dtype=out.dtype).clamp(min=1), alpha=4 * underflow)
    out_bound.addcmul_(lse.abs(), out.abs(), value=16 * FLOAT32_ROUNDING)  # merging splits
    lse_bound = lse_error(delta)
    if in_fp8:
        # δ has a quarter of what a sum can lose. A loss common to all keys cancels only in weights.
        lse_bound += 2 * delta
    if rounded_sum:
        lse_bound += unit
    return Reference(out, lse, out_bound, lse_bound)


def error_ratio(actual: Tensor, exact: Tensor, bound: Tensor) -> Tensor:
    """Error as a share of the bound: above 1 is wrong. A NaN on either side gives infinity."""
    return (actual - exact).abs_().div_(bound).nan_to_num_(nan=torch.inf, posinf=torch.inf)
