"""Runs a Python function as one operator, which is how a graph capture sees a real kernel.

Inside it the kernel may read lengths and page ids, as device code does. A replay calls it again
with the tensors and scalars that it was captured with.
"""

from collections.abc import Callable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_KERNELS: WeakValueDictionary[int, Callable[[], None]] = WeakValueDictionary()
_LIBRARY = torch.library.Library("pagefuzz_planted", "FRAGMENT")
_LIBRARY.define("launch(Tensor(a!) target, int kernel) -> ()")
_LIBRARY.impl("launch", lambda target, kernel: _KERNELS[kernel](), "CompositeExplicitAutograd")


class Launcher:
    """Keeps its kernels alive for as long as a graph may replay them."""

    def __init__(self) -> None:
        self._kernels: list[Callable[[], None]] = []

    def __call__(self, kernel: Callable[[], None], target: Tensor) -> None:
        self._kernels.append(kernel)
        _KERNELS[id(kernel)] = kernel
        torch.ops.pagefuzz_planted.launch(target, id(kernel))
