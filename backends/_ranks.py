"""Context parallelism on one device: the ranks take turns, and their answers are merged by LSE."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagefuzz.backends._protocol import AdapterMistake


def over_ranks(
    attend: Callable[[int, Tensor, Tensor], Any], size: int, k: Tensor, v: Tensor, out: Tensor
) -> tuple[Tensor, Tensor]:
    """`attend(rank, k_cache, v_cache)` is given each rank's slots of the pages in turn."""
    outs, lses = [], []
    for rank in range(size):
        result = attend(rank, k[:, rank::size], v[:, rank::size])
        shapes = [getattr(x, "shape", None) for x in result] if isinstance(result, tuple) else None
        if shapes != [out.shape, out.shape[:2]]:
            raise AdapterMistake(
                "with context parallelism, return (out, lse) as [tokens, q_heads, dim] and "
                "[tokens, q_heads], so that the ranks can be merged"
            )
        # Kernels give a query that sees no key either infinity as its LSE, and any output.
        is_empty = result[1].isinf()
        outs.append(result[0].float().masked_fill(is_empty[..., None], 0))
        lses.append(result[1].masked_fill(is_empty, -torch.inf))
    by_rank = torch.stack(lses)
    out.copy_((torch.stack(outs) * by_rank.softmax(0)[..., None]).sum(0))
    return out, by_rank.logsumexp(0)
