"""Flat memory that is cut into tensors, and compared bit by bit in one operator."""

import torch
from torch import Tensor

# Bounds the temporaries of a comparison, since pools reach several GiB.
ELEMENTS_AT_ONCE = 2**27
# Finite, since memory that a row does not own is; and a valid page id, length and offset.
FLOAT_CANARY = 777.0
INT_CANARY = 1
# In every dtype, a NaN that no arithmetic produces, to tell an unwritten output from a leak.
UNWRITTEN_BITS = 0x7FD5
_ALIGNMENT = 128


def aligned(elements: int) -> int:
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


def carve(memory: Tensor, start: int, elements: int, dtype: torch.dtype) -> Tensor:
    """From byte `start` on, with its own storage: `torch.compile` cannot alias two dtypes."""
    storage = memory.untyped_storage()[start : start + elements * dtype.itemsize]
    return memory.new_empty(0, dtype=dtype).set_(storage)


def changed(actual: Tensor, expected: Tensor) -> Tensor:
    """Which elements differ in any bit."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    return actual.view(bits) != expected.view(bits)


def differs(actual: Tensor, expected: Tensor) -> Tensor:
    """Whether two flat int64 buffers differ. The answer stays on their device."""
    if len(actual) <= ELEMENTS_AT_ONCE:
        return (actual != expected).any()
    pairs = zip(actual.split(ELEMENTS_AT_ONCE), expected.split(ELEMENTS_AT_ONCE), strict=True)
    return torch.stack([(ours != theirs).any() for ours, theirs in pairs]).any()


def first_change(actual: Tensor, expected: Tensor) -> Tensor:
    """Of two flat int64 buffers: an index, and the word that each has there."""
    index = (actual != expected).view(torch.uint8).argmax(0, keepdim=True)
    return torch.cat([index, actual.gather(0, index), expected.gather(0, index)])
