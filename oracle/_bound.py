"""How far from the exact answer a correct kernel may be. docs/reference/checks.md derives it."""

from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32_ROUNDING = 2.0**-24
LSE_SLACK = 0.002
MERGE_ROUNDINGS = 16
_LARGEST_SINH = 600.0  # of which float64 holds a product


class Reference(NamedTuple):
    """Exact answers in float64, and the largest error allowed in each element."""

    out: Tensor
    lse: Tensor
    out_bound: Tensor
    lse_bound: Tensor


def logit_rounding(head_dim: int, largest_product: Tensor) -> Tensor:
    """δ: the error of a dot product summed in float32, given max(scale·|q|·|k|)."""
    # Roundings to nearest partly cancel. Tensor cores truncate each product, and those add up.
    return largest_product * float((2 * head_dim**0.5 + head_dim / 2) * FLOAT32_ROUNDING)


def fp8_logit_error(head_dim: int) -> float:
    """As a share of max(scale·|q|·|k|). Hopper's tensor cores sum FP8 products in 14 bits."""
    return head_dim / 2 * 2.0**-14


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
) -> Reference:
    """`weights` is `[..., queries, keys]`; `lse`, `keys` and `delta` are `[..., queries, 1]`."""
    unit = max(torch.finfo(dtype).eps / 2, 2**-20)  # in float32, for an approximate exp
    underflow = unit * torch.finfo(dtype).tiny
    out, magnitude = weights @ v, v.abs()
    rounding = torch.add(4 * unit, keys, alpha=FLOAT32_ROUNDING) * weights
    rounding.add_(weights.clamp(max=underflow), alpha=2)
    if zero_points:
        # A kernel may sum the unsigned numbers and their zero points apart, and subtract last.
        out_bound = rounding @ (v - 2 * v.amin(-1, keepdim=True).clamp(max=0))
    else:
        out_bound = rounding @ magnitude
    spread = (weights @ magnitude.square_()).addcmul_(out, out, value=-1).clamp_(min=0).sqrt_()
    v_scale = v_scale.clamp(min=1) if isinstance(v_scale, Tensor) else max(1.0, v_scale)
    # sinh, since a light key can take over once δ passes 1. The subtraction above may lose it.
    spread.add_(out.abs(), alpha=FLOAT32_ROUNDING)
    out_bound.addcmul_(delta.clamp(max=_LARGEST_SINH).sinh_(), spread).add_(4 * underflow * v_scale)
    out_bound.addcmul_(lse.abs(), out.abs(), value=MERGE_ROUNDINGS * FLOAT32_ROUNDING)
    lse_bound = 2 * delta + LSE_SLACK
    if rounded_sum:
        lse_bound += unit
    return Reference(out, lse, out_bound, lse_bound)


def error_ratio(actual: Tensor, exact: Tensor, bound: Tensor) -> Tensor:
    """Error as a share of the bound: above 1 is wrong. A NaN on either side gives infinity."""
    return (actual - exact).abs_().div_(bound).nan_to_num_(nan=torch.inf, posinf=torch.inf)
