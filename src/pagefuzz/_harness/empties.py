"""Marks the 16-bit tensors that a backend gets from `torch.empty`, as `out` is marked.

They start as NaN anyway, but a CPU gives the NaNs that it computes the same bits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pagefuzz._harness.buffers import UNWRITTEN_BITS

_EMPTIES = (torch.empty, torch.empty_like, Tensor.new_empty)


class MarkedEmpties(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_empty = not torch.compiler.is_compiling() and func in _EMPTIES
        if is_empty and result.dtype in (torch.float16, torch.bfloat16):
            result.view(torch.int16).fill_(UNWRITTEN_BITS)
        return result
