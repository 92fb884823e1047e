"""What the vLLM and SGLang adapters need in order to run under Triton's interpreter."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton

from pagefuzz import Layer, Unsupported

INTERPRETED = triton.knobs.runtime.interpret
MAX_INTERPRETED_HEADS = 12


def prepare_interpreter(layers: list[Layer]) -> None:
    if INTERPRETED:
        if sum(layer.q_heads for layer in layers) > MAX_INTERPRETED_HEADS:
            raise Unsupported(f"over {MAX_INTERPRETED_HEADS} heads are too slow to interpret")
        make_launches_recordable()


@cache
def make_launches_recordable() -> object:
    """Makes each launch one torch operator, so that the CPU's graph recorder can replay it.

    As in a CUDA graph, the grid, the scalars and the tensors' addresses freeze at capture.
    """
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    # An operator cannot take a function, so it takes a tensor whose storage is a weak key to one.
    launches: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
    library: Any = torch.library.Library("interpreted", "FRAGMENT")
    library.define("launch(Tensor(a!) handle) -> ()")
    library.impl("launch", lambda handle: launches[handle.untyped_storage()](), "CPU")

    def launch(kernel: object, *args: object, **kwargs: object) -> None:
        handle = torch.zeros(1)
        launches[handle.untyped_storage()] = partial(run, kernel, *args, **kwargs)
        torch.ops.interpreted.launch(handle)

    InterpretedFunction.run = launch
    # The operator lasts only while something holds its library.
    return library
