"""Runs a Python function as one torch operator, so that the CPU's graph recorder can replay it."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch

# An operator cannot take a function, so it takes a tensor whose storage is a weak key to one.
_KERNELS: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
_LIBRARY = torch.library.Library("recordable", "FRAGMENT")
_LIBRARY.define("launch(Tensor(a!) handle) -> ()")
_LIBRARY.impl("launch", lambda handle: _KERNELS[handle.untyped_storage()](), "CPU")


def launch(kernel: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """As on a GPU, the kernel may read its tensors, and a replay gets the capture's arguments."""
    handle = torch.zeros(1)
    _KERNELS[handle.untyped_storage()] = lambda: kernel(*args, **kwargs)
    torch.ops.recordable.launch(handle)
