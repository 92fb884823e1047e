"""Canaries behind the tensors that a backend allocates for itself, also inside its operators.

Without them such a write lands in whatever the allocator put next, which differs from process to
process, so it could be neither confirmed nor shrunk.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from pagefuzz._verdict import Failure

_CANARY = 0xA5
_GUARD_BYTES = (2**14, 2**20)
# Guarded tensors stay alive until the step ends.
_BYTES_A_STEP = 2**28
_FACTORIES = {
    getattr(torch.ops.aten, form.format(name))
    for name in ("empty", "zeros", "full")
    for form in ("{}", "{}_like", "new_{}")
} | {torch.ops.aten.empty_strided}


class _Guarded(NamedTuple):
    layer: int
    dtype: torch.dtype
    shape: torch.Size
    guard: Tensor


class Overruns(NamedTuple):
    """A copy of a step's canaries, and for each its (layer, dtype, shape, length)."""

    canaries: Tensor
    owners: list[tuple[int, torch.dtype, torch.Size, int]]

    def found(self) -> Tensor:
        return (self.canaries != _CANARY).any()

    def failures(self, step: int) -> Iterator[Failure]:
        guards = (self.canaries != _CANARY).cpu().split([length for *_, length in self.owners])
        for changed, (layer, dtype, shape, _) in zip(guards, self.owners, strict=True):
            if changed.any():
                reach = int(changed.nonzero()[-1]) // dtype.itemsize + 1
                type_name = str(dtype).removeprefix("torch.")
                yield Failure(
                    check="guards",
                    message=f"the backend wrote {reach} element{'s' * (reach > 1)} past the end "
                    f"of a {type_name} {list(shape)} tensor that it allocated itself",
                    step=step,
                    layer=layer,
                    origin=f"its own {len(shape)}-D {type_name} tensor",
                    overrun=reach,
                )


class GuardedAllocations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.layer = device, 0
        self._keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        self._guarded: dict[torch.UntypedStorage, _Guarded] = {}
        self._bytes = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run the backend's code uncompiled."""
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace != "aten" and any(map(self._is_on_device, args)):
            # Goes straight to the library's kernel, so that the mode can stay on inside it.
            with self:
                result = func.redispatch(self._keys, *args, **kwargs)
            return self._returnable(func, result)
        result = func(*args, **kwargs)
        if func.overloadpacket in _FACTORIES and "out" not in kwargs and self._is_on_device(result):
            self._guard(result)
        elif func._schema.is_mutable:
            for written in result if isinstance(result, tuple) else [result]:
                self._release_if_grown(written)
        return result

    def take(self) -> Overruns:
        kept = list(self._guarded.values())
        self._guarded, self._bytes = {}, 0
        guards = [each.guard for each in kept]
        return Overruns(
            torch.cat(guards) if guards else self._no_bytes(),
            [(each.layer, each.dtype, each.shape, len(each.guard)) for each in kept],
        )

    def _is_on_device(self, value: object) -> bool:
        return (
            type(value) is Tensor and value.device == self.device and value.layout == torch.strided
        )

    def _returnable(self, func: torch._ops.OpOverload, result: Any) -> Any:
        """C++ may leave a tensor in a `Tensor[]` undefined, but no mode can hand that back."""
        if [str(each.type) for each in func._schema.returns] == ["List[Tensor]"]:
            return [self._no_bytes() if each is None else each for each in result]
        return result

    def _no_bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.device)

    def _guard(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        length = min(max(_GUARD_BYTES[0], 8 * size), _GUARD_BYTES[1])
        if size and self._bytes + size + length <= _BYTES_A_STEP:
            self._bytes += size + length
            storage.resize_(size + length)
            guard = self._no_bytes().set_(storage)[size:].fill_(_CANARY)
            self._guarded[storage] = _Guarded(self.layer, tensor.dtype, tensor.shape, guard)

    def _release_if_grown(self, tensor: Any) -> None:
        """`resize_` and `out=` grow a tensor into its guard by right."""
        guarded = self._is_on_device(tensor) and self._guarded.get(tensor.untyped_storage())
        if guarded and tensor.nbytes > guarded.guard.storage_offset():
            del self._guarded[tensor.untyped_storage()]
