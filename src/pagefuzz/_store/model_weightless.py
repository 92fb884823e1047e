"""Runs a model of any size on a CPU, in little memory and time, for its shapes and control flow.

The meta device alone will not do: routers and masks branch on values, which meta tensors lack.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 2**17  # elements


def weightless_model(config: Any, attention: str) -> torch.nn.Module:
    """The decoder of a text config. Each large weight is a view of a single number."""
    if getattr(config, "num_experts_per_tok", 1) is None:  # no default, and no bearing on attention
        config.num_experts_per_tok = 1
    config.return_dict = True
    with torch.device("meta"):
        model: torch.nn.Module = _model_class(config)._from_config(
            config,
            attn_implementation=attention,
            experts_implementation="eager",
            dtype=torch.float32,
        )
    for module in model.modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.nn.Parameter):
                setattr(module, name, torch.nn.Parameter(_filled(value), requires_grad=False))
            elif isinstance(value, torch.Tensor):
                setattr(module, name, _filled(value))
    return model.eval()


def _model_class(config: Any) -> Any:
    """The Auto classes do not list the text half of every multimodal model."""
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    if namesake := getattr(module, type(config).__name__.replace("Config", "Model"), None):
        return namesake
    takers = [
        each
        for name, each in vars(module).items()
        if name.endswith("Model") and "PreTrained" not in name and "Encoder" not in name
        if getattr(each, "config_class", None) is type(config)
    ]
    if len(takers) != 1:
        raise LookupError(f"no one decoder takes a {type(config).__name__}")
    return takers[0]


class SkipLargeOps(TorchFunctionMode):
    """An operation on a large tensor gives a constant of the right shape."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and not kwargs:  # most calls, and slow on meta
            return _constant((*args[0].shape[:-1], len(args[1])), args[0].dtype)
        if func.__name__ == "__get__" or not any(map(_is_large, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        if func.__name__ == "to":
            return _constant(args[0].shape, func(args[0].new_ones(()), *args[1:], **kwargs).dtype)
        if func.__name__ == "__getitem__":  # a view, or else an index that meta cannot read
            indices = [each for each in tree_leaves(args[1]) if isinstance(each, torch.Tensor)]
            if all(each.ndim == 0 or each.dtype == torch.bool for each in indices):
                return func(*args)
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, _filled, func(*args, **kwargs))


def _is_large(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_large, value))
    return isinstance(value, torch.Tensor) and value.numel() > _LARGE


def _filled(like: torch.Tensor) -> torch.Tensor:
    return _constant(like.shape, like.dtype)


def _constant(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    view = torch.ones((), dtype=dtype).expand(shape)
    return view if _is_large(view) else view.clone()
