"""A stand-in for CUDA graphs on a CPU: operators, their tensors and scalars freeze at capture."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")
aten = torch.ops.aten


def record(work: Callable[[], T]) -> Callable[[], T]:
    with _NoHostReads(), _Recorder() as recorder:
        result = work()

    def replay() -> T:
        # The capture may have made inference tensors, which only this mode may write to.
        with torch.inference_mode():
            for operator, args, kwargs, outputs in recorder.tape:
                fresh = operator(*args, **kwargs)
                for output, value in zip(outputs, _tensors(fresh), strict=False):
                    output.copy_(value)
        return result

    return replay


def _refuse(what: object) -> RuntimeError:
    return RuntimeError(f"{what} reads a tensor on the host, which a graph capture does not allow")


def _tensors(value: object) -> list[Tensor]:
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def _aliased(value: Any) -> Any:
    """An alias keeps today's shape even if the caller later reshapes the tensor in place."""
    if isinstance(value, list | tuple):
        return [_aliased(each) for each in value]
    return value.detach() if isinstance(value, Tensor) else value


def _reads_on_host(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator in (aten.index.Tensor, aten.index_put_.default):
        by_mask = any(index.dtype == torch.bool for index in _tensors(args[1]))
        return by_mask and (operator is aten.index.Tensor or args[2].numel() > 1)
    sized_by_data = torch.Tag.dynamic_output_shape in operator.tags
    return torch.Tag.data_dependent_output in operator.tags or (
        sized_by_data and kwargs.get("output_size") is None
    )


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape: list[tuple[Any, Any, Any, list[Tensor]]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first operator imports the compiler, which takes seconds in every worker.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():
            # Composite operators arrive whole in this mode, and `reshape` may or may not copy.
            with self:
                if (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        if _reads_on_host(func, args, kwargs):
            raise _refuse(func)
        result = func(*args, **kwargs)
        if func is aten.lift_fresh.default:
            self.tape.append((aten.alias.default, (result.clone(),), {}, [result.detach()]))
        elif not (func.is_view or torch.Tag.inplace_view in func.tags):
            refill = [] if func._schema.is_mutable else _aliased(_tensors(result))
            named = {name: _aliased(value) for name, value in kwargs.items()}
            self.tape.append((func, _aliased(args), named, refill))
        return result


class _NoHostReads(TorchFunctionMode):
    """These reads bypass the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise _refuse(f"{func.__name__}()")
        return func(*args, **(kwargs or {}))
