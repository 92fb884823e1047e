"""What a model's attention computes, found without the reader's hooks.

The reader watches the arguments of the attention function. This runs transformers' eager
arithmetic, plants known products of Q and K in it, and takes the weights that come out.
"""

from dataclasses import dataclass
from unittest.mock import patch

import torch
import transformers
from torch.overrides import TorchFunctionMode

from pagefuzz._store.model_weightless import SkipLargeOps, weightless_model

TOKENS = 5
# The first queries' are small, and show the scale. The last one's are large, and show a soft cap.
PRODUCTS = torch.arange(TOKENS).sub(1.5) * torch.tensor([1, 1, -2, 3, 0.0]).unsqueeze(1)
PRODUCTS[-1] = 1000 + PRODUCTS[3]
PRODUCT_OPS = {"matmul", "__matmul__", "bmm", "baddbmm"}


@dataclass
class Attention:
    head_dim: int
    write: tuple | None  # the layer's id, and the shapes of the K and V that it has just cached
    has_sinks: bool
    prescale: float
    weights: torch.Tensor = None  # heads, queries, keys
    value_dim: int = None


class Eager(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.found, self.write, self.inside, self.open = [], None, [], None

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.__name__ not in PRODUCT_OPS or not self.inside:
            return func(*args, **kwargs)
        left, right = (kwargs["batch1"], kwargs["batch2"]) if "batch1" in kwargs else args[-2:]
        if self.open:
            self.open.weights = left.reshape(-1, TOKENS, TOKENS).float()
            self.open.value_dim, self.open = right.shape[-1], None
        elif left.shape[-2] == right.shape[-1] == TOKENS:
            module = self.inside[-1]
            sinks = getattr(module, "sinks", None) is not None
            prescale = module.scaling if type(module).__name__ in SCALE_Q_FIRST else 1
            self.open = Attention(left.shape[-1], self.write, sinks, prescale)
            self.found.append(self.open)
            self.write, batch = None, left.shape[:-2]
            pair = (prescale * PRODUCTS, torch.eye(TOKENS))
            left, right = (each.expand(*batch, -1, -1) for each in pair)
            if "batch1" in kwargs:
                return func(*args, **kwargs | {"batch1": left, "batch2": right})
            return func(*args[:-2], left, right, **kwargs)
        return func(*args, **kwargs)


SCALE_Q_FIRST = ("Kosmos2_5TextAttention", "OPTAttention", "XGLMAttention")


def eager_attention(config):
    model, eager, update = weightless_model(config, "eager"), Eager(), transformers.Cache.update
    for module in model.modules():
        name = type(module).__name__
        if name.endswith(("Attention", "MLA")) and not any(s in name for s in ("Delta", "Lightn")):
            module.register_forward_pre_hook(lambda module, _: eager.inside.append(module))
            module.register_forward_hook(lambda *_: eager.inside.clear())

    def recorded(cache, k, v, index, *more, **named):
        eager.write = (index, k.shape, v.shape)
        return update(cache, k, v, index, *more, **named)

    with SkipLargeOps(), eager, patch.object(transformers.Cache, "update", recorded):
        model(input_ids=torch.full((1, TOKENS), 5), use_cache=True)
    return eager.found
