"""Arithmetic that holds only for moderate numbers."""

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State, by_group
from pagefuzz._selftest.planted._catalog import fault


@fault("finite-mask-value", ["saw_masked_keys", "option_ignored"], q_len=2, kv_len=2)
class FiniteMaskValue(Base):
    """Masks with -50000, which outweighs logits that are lower still."""

    def mask(self, row: KernelRow, logits: Tensor, visible: Tensor) -> Tensor:
        return logits.masked_fill_(~visible, -50_000)


@fault("running-max-starts-finite", ["missed_keys"])
class RunningMaxStartsFinite(Base):
    """Starts its running maximum at -10000, so the weights of lower logits all underflow."""

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        row_max = logits.amax(-1, keepdim=True).clamp(min=-10_000)
        weights = (logits - row_max).exp()
        row_sum = weights.sum(-1, keepdim=True)
        out = by_group(weights / row_sum.clamp(min=1e-38), v)
        return State(out, (row_max + row_sum.log())[..., 0])


@fault("softcap-overflows")
class SoftcapOverflows(Base):
    """Takes tanh from exp(2x), which is infinite for a logit of 45 times the cap."""

    def cap(self, row: KernelRow, logits: Tensor) -> Tensor:
        if not row.layer.softcap:
            return logits
        grown = (2 * logits / row.layer.softcap).exp()
        return super().cap(row, logits).masked_fill_(grown.isinf(), torch.nan)


@fault("sum-overflows-float16")
class SumOverflowsFloat16(Base):
    """Holds the sum of weighted values in the output's type before it divides."""

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        out, lse = super().softmax(row, logits, v)
        held = (out * (lse - logits.amax(-1)).exp()[..., None]).to(self.model.dtype)
        return State(torch.where(held.isinf(), held, out), lse)
