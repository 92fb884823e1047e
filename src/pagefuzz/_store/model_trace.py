"""Runs a model on two tokens, and records what each layer hands to its cache and its kernel.

Whatever a `Layer` cannot express is refused, and so is whatever is not recognised.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
import transformers
from transformers.masking_utils import eager_mask

from pagefuzz._errors import BadField
from pagefuzz._store.model_weightless import SkipLargeOps, weightless_model
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD, MAX_CONTEXT

_IMPLEMENTATION = "pagefuzz"
_TOKENS = 2
_MaskRule = Callable[..., torch.Tensor]  # of a batch row, a head, a query and a key
# Passed down to every attention function, and of no effect on its result.
_BOOKKEEPING = re.compile(r"cache_position|dropout|output_\w+|position_ids|return_dict|use_cache")
_INLINE = "transformers computes its attention inline, where it cannot be read"
_PLAIN_CACHES = re.compile(r"Dynamic(SlidingWindow)?Layer|LinearAttentionAnd\w+AttentionLayer")


class Trace:
    """`layers` are those that attend, and `latents` the (rank, rotary size) of those with MLA."""

    def __init__(self, config: Any) -> None:
        self.layers: dict[int, Layer] = {}
        self.latents: dict[int, tuple[int, int]] = {}
        # By address, which a view keeps. Each tensor is kept alive, so that no other gets it.
        self._masks: dict[int, tuple[torch.Tensor, _MaskRule]] = {}
        self._keys: dict[int, tuple[torch.Tensor, int]] = {}
        self._write: tuple[int, torch.Tensor, object] | None = None

        update = transformers.Cache.update

        def watched_update(cache: Any, k: Any, v: Any, index: int, *more: Any, **named: Any) -> Any:
            stored = update(cache, k, v, index, *more, **named)
            self._write = (index, k, cache.layers[index])
            return stored

        transformers.AttentionInterface.register(_IMPLEMENTATION, self._attend)
        transformers.AttentionMaskInterface.register(_IMPLEMENTATION, self._mask)
        try:
            model = weightless_model(config, _IMPLEMENTATION)
        except KeyError as error:  # from a family's own table of attention classes
            raise BadField(_INLINE) if error.args == (_IMPLEMENTATION,) else error from None
        if any("CrossAttention" in type(each).__name__ for each in model.modules()):
            raise BadField("it has cross-attention layers, which pagefuzz does not test")
        with SkipLargeOps(), patch.object(transformers.Cache, "update", watched_update):
            model(input_ids=torch.full((1, _TOKENS), 5), use_cache=True)
        if self._write:
            raise BadField(_INLINE)

    def _mask(self, **arguments: Any) -> torch.Tensor:
        mask: torch.Tensor = eager_mask(**arguments | {"allow_is_bidirectional_skip": False})
        self._masks[mask.data_ptr()] = (mask, arguments["mask_function"])
        return mask

    def _attend(
        self,
        module: Any,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        attention_mask: torch.Tensor | None,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> tuple[torch.Tensor, None]:
        write, self._write = self._write, None
        index, written, cache = write or (getattr(module, "layer_idx", None) or 0, k, None)

        def refuse_unless(holds: object, what: str) -> None:
            if not holds:
                raise BadField(f"layer {index} {what}, which pagefuzz does not test")

        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        refuse_unless(is_causal, "attends in both directions")
        topk = None
        if (indices := others.pop("indices", None)) is not None:
            topk = getattr(module.config, "index_topk", None)
            lists_keys = topk and indices.shape == (1, _TOKENS, min(topk, _TOKENS))
            refuse_unless(lists_keys, "has sparse attention that is not over a query's top keys")
        # The indexer's own keys, which its cache also holds, are no part of attention.
        kind = type(cache).__name__.replace("Indexed", "" if topk else "Indexed")
        is_plain = cache is None or _PLAIN_CACHES.fullmatch(kind)
        refuse_unless(is_plain, f"has a sparse or compressed cache ({type(cache).__name__})")
        refuse_unless(k.shape[2] == q.shape[2], "attends to more keys than it has tokens")
        extras = [n for n, v in others.items() if v is not None and not _BOOKKEEPING.fullmatch(n)]
        refuse_unless(not extras, f"gives its kernel {', '.join(extras)}")
        address = 0 if attention_mask is None else attention_mask.data_ptr()
        _, rule = self._masks.get(address, (None, None))
        refuse_unless(rule, "makes a mask or a bias of its own")
        refuse_unless(index not in self.layers, "attends more than once")
        # Without a write, the keys must be the very ones that an earlier layer was given.
        _, owner = self._keys.get(0 if write else k.data_ptr(), (None, None))
        refuse_unless(write or owner is not None, "attends without a KV cache")

        assert rule is not None
        window, chunk = _local_span(rule, index)
        kept = getattr(cache, "sliding_window", None)
        for place, size in (("kernel", sliding_window), ("cache", kept)):
            if size and size < MAX_CONTEXT and size != (window or chunk):
                raise BadField(
                    f"layer {index} gives its {place} a window of {size} and its mask "
                    f"{window or 'none'}, so it is unclear what it attends to; see sliding_window"
                )

        if rank := getattr(module, "kv_lora_rank", None):
            self.latents[index] = (rank, module.qk_rope_head_dim)
        _, q_heads, _, head_dim = q.shape
        layer = Layer(
            id=index,
            q_heads=q_heads,
            # Some families repeat their KV heads between the cache and the kernel.
            kv_heads=(k if rank else written).shape[1],
            head_dim=head_dim,
            v_head_dim=None if v.shape[3] == head_dim else v.shape[3],
            scale=_scale(module, scaling, head_dim),
            window=window,
            chunk=chunk,
            topk=topk,
            softcap=float(softcap) if softcap else None,
            sinks=None if s_aux is None else BY_FIELD["sinks"].usual(q_heads, index),
            shares_cache=owner,
        )
        self.layers[index] = layer
        self._keys.setdefault(k.data_ptr(), (k, index))
        return q.new_ones(1, q.shape[2], q_heads, v.shape[3]), None


def _scale(module: Any, given: float | None, head_dim: int) -> float:
    # A layer that scales Q itself, as OPT's does, passes 1. Engines leave that to the kernel.
    scale = getattr(module, "scaling", given) if given == 1 else given
    return head_dim**-0.5 if scale is None or math.isclose(scale, head_dim**-0.5) else float(scale)


def _local_span(rule: _MaskRule, index: int) -> tuple[int | None, int | None]:
    """The window and the chunk size of a mask function, found by asking it about far positions."""

    def sees(query: int, key: int) -> bool:
        return bool(rule(*torch.tensor([0, 0, query, key])))

    def first_seen(query: int) -> int:
        return bisect_left(range(query), True, key=lambda key: sees(query, key))

    far = 4 * MAX_CONTEXT
    start = first_seen(far)
    size = start - first_seen(start - 1) if start else None
    is_window = first_seen(far + 1) == start + 1 and size == far + 1 - start
    window, chunk = (size, None) if is_window else (None, size)

    edges = (0, 1, size or 2, 2 * (size or 2) - 1, far - 1)
    queries, keys = torch.cartesian_prod(*[torch.tensor([*edges, *(e + 1 for e in edges)])] * 2).T
    expected = (keys <= queries) & (queries - keys < (window or 2 * far))
    expected &= queries // (chunk or 2 * far) == keys // (chunk or 2 * far)
    zero = torch.tensor(0)
    if not torch.equal(rule(zero, zero, queries, keys), expected):
        raise BadField(f"layer {index} has a mask that is not causal, sliding or chunked")
    # No context that pagefuzz draws would reach a longer one.
    return (window, chunk) if size and size < MAX_CONTEXT else (None, None)
