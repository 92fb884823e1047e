"""Arithmetic that holds only for moderate numbers."""

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, by_group
from pagefuzz._selftest.planted._catalog import patch


@patch(Base.mask, ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=2)
def finite_mask_value(self: Base, row: KernelRow, logits: Tensor, visible: Tensor) -> Tensor:
    """Masks with -50000, which outweighs logits that are lower still."""
    return logits.masked_fill_(~visible, -50_000)


@patch(Base.softmax, ["missed_keys"])
def running_max_starts_finite(self: Base, row: KernelRow, logits: Tensor, v: Tensor) -> State:
    """Starts its running maximum at -10000, so the weights of lower logits all underflow."""
    row_max = logits.amax(-1, keepdim=True).clamp(min=-10_000)
    weights = (logits - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True)
    out = by_group(weights / row_sum.clamp(min=1e-38), v)
    return State(out, (row_max + row_sum.log())[..., 0])


@patch(Base.cap)
def softcap_overflows(self: Base, row: KernelRow, logits: Tensor) -> Tensor:
    """Takes tanh from exp(2x), which is infinite for a logit of 45 times the cap."""
    if not row.layer.softcap:
        return logits
    grown = (2 * logits / row.layer.softcap).exp()
    return Base.cap(self, row, logits).masked_fill_(grown.isinf(), torch.nan)


@patch(Base.softmax)
def sum_overflows_float16(self: Base, row: KernelRow, logits: Tensor, v: Tensor) -> State:
    """Holds the sum of weighted values in the output's type before it divides."""
    out, lse = Base.softmax(self, row, logits, v)
    held = (out * (lse - logits.amax(-1)).exp()[..., None]).to(self.model.dtype)
    return State(torch.where(held.isinf(), held, out), lse)
