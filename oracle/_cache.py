"""The expected cache: what a correct append leaves behind, and nothing else."""

import torch
from torch import Tensor

# Bounds the temporaries of a comparison, since pools reach several GiB.
_CHUNK = 2**26


def store(cache: Tensor, pages: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """Writes `tokens[i]` to slot `slots[i]` of page `pages[i]`."""
    cache.index_put_((pages, slots), tokens)


def differs(actual: Tensor, expected: Tensor) -> Tensor:
    """Whether two flat buffers differ in any bit. The answer stays on their device."""
    if len(actual) <= _CHUNK:
        return (_words(actual) != _words(expected)).any()
    pairs = zip(_words(actual).split(_CHUNK), _words(expected).split(_CHUNK), strict=True)
    return torch.stack([(ours != theirs).any() for ours, theirs in pairs]).any()


def _words(buffer: Tensor) -> Tensor:
    return buffer.view(torch.int64)
