"""A script's checks. An error, a crash and a hang need none: they end it by themselves."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from pagefuzz._repro.case import Case, Step
from pagefuzz._repro.standalone.data import with_scales_of
from pagefuzz.oracle._bound import bounded, fp8_logit_error
from pagefuzz.oracle._logits import log_sum_exp, logit_bound, modify_logits
from pagefuzz.oracle._visibility import visible
from pagefuzz.scenario import Layer, Pool


def reference(
    case: Case, step: Step, layer: Layer, head: int, tokens: slice, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, ...]:
    """The output and LSE of one head of one row in float64, and the error allowed in each."""
    q, k, v, kv_len = q[tokens, head].cpu().double(), k.cpu().double(), v.cpu().double(), len(k)
    if layer.head_scales:
        layer = with_scales_of(layer, head // layer.group, "cpu")
    if layer.cache_dtype:
        k, v = k * layer.k_scale, v * layer.v_scale
    if case.has_nans:
        k, v = k.nan_to_num(), v.nan_to_num()  # no query sees those slots
    if case.per_head:
        own = {x: getattr(layer, x)[head : head + 1] for x in case.per_head if getattr(layer, x)}
        layer = type(layer)(**vars(layer) | own)
    queries, keys = torch.arange(kv_len - len(q), kv_len)[:, None], torch.arange(kv_len)
    if step.masks:
        seen = torch.tensor(step.masks[layer.id][tokens])[:, :kv_len] == 1
    elif layer.topk:
        seen = (torch.tensor(step.selected[layer.id][tokens])[..., None] == keys).any(1)
    else:
        seen = visible(layer, queries, keys, kv_len)
    logits, magnitudes, hidden = layer.scale * q @ k.T, layer.scale * q.abs() @ k.abs().T, ~seen
    if case.per_head:
        logits, magnitudes = logits[None], magnitudes[None]
    delta = logit_bound(
        layer, logits, magnitudes, hidden, kv_len, case.logit_error, case.tanh_error
    )
    if case.fp8_queries and layer.cache_dtype:
        error = case.logit_error + fp8_logit_error(layer.head_dim)
        delta = logit_bound(layer, logits, magnitudes, hidden, kv_len, error, case.tanh_error)
    logits = modify_logits(layer, logits, queries, keys)
    logits.masked_fill_(hidden, -torch.inf)
    lse = log_sum_exp(layer, logits)
    weights, counts = (logits - lse).exp(), seen.sum(-1, keepdim=True).double()
    return bounded(
        weights, v, lse, counts, delta,
        getattr(torch, layer.cache_dtype) if case.fp8_queries and layer.cache_dtype else case.dtype,
        layer.v_scale if layer.cache_dtype else 1.0, case.rounded_sum,
        layer.token_scales == "int4" if layer.token_scales else False,
        4 if case.fp8_queries and layer.cache_dtype else case.roundings,
        bool(layer.cache_dtype) if case.fp8_queries else False,
    )  # fmt: skip


def check_layer(
    case: Case, step: Step, layer: Layer, pool: Pool, q: Tensor, k: Tensor, v: Tensor,
    cache: Any, inputs: Any, result: Any,
) -> None:  # fmt: skip
    if case.check == "cache":
        check_cache(
            step, layer, cache.read() if case.owns_caches or layer.token_scales else cache, k, v
        )
    if case.checks_out and not (case.is_class and inputs["out"][: sum(step.q_lens)].isnan().all()):
        result = inputs["out"]  # whatever else was returned
    if layer.id in case.checked_layers and (case.check == "output" or result is not None):
        check_answer(case, step, layer, pool, q, k, v, result)


def check_answer(
    case: Case, step: Step, layer: Layer, pool: Pool, q: Tensor, k: Tensor, v: Tensor, got: Tensor
) -> None:
    """Compares the output or the LSE of each row and head with the reference."""
    for row, head in product(range(len(step.q_lens)), range(layer.q_heads)):
        if None in step.requests and step.requests[row] is None:
            continue  # padding may return anything
        pages, size, kv = step.page_tables[layer.pool][row], pool.page_size, head // layer.group
        keys = [page * size + n for page in pages for n in range(size)][: step.kv_lens[row]], kv
        tokens = slice(sum(step.q_lens[:row]), sum(step.q_lens[: row + 1]))
        if case.check == "lse":
            _, right, _, bound = reference(case, step, layer, head, tokens, q, k[keys], v[keys])
        else:
            right, _, bound, _ = reference(case, step, layer, head, tokens, q, k[keys], v[keys])
        found = got[tokens, head].cpu().reshape(right.shape)
        excess = ((found - right).abs() / bound).nan_to_num(nan=torch.inf)
        if excess[at := torch.unravel_index(excess.argmax(), excess.shape)] > 1:
            text = f"{found[at]:.6g}, not {right[at]:.6g} +- {bound[at]:.2g}"
            if not case.is_one_call:
                text += f", in step {step.number}, layer {layer.id}"
            raise SystemExit(f"FAILED {case.check}: row {row}, query {at[-2]}, head {head}: {text}")


def check_cache(step: Step, layer: Layer, cache: Any, k: Tensor, v: Tensor) -> None:
    """Compares every byte of K and V."""
    for name, found, right in zip("KV", cache, (k, v), strict=True):
        wrong = found.flatten(0, 1).view(torch.uint8) != right.to(found.dtype).view(torch.uint8)
        for start, stop in step.unchecked_slots[layer.pool]:
            wrong[start:stop] = False
        for page, slot in wrong.view(*found.shape[:2], -1).any(-1).nonzero().tolist():
            where = f"slot {slot} of page {page}, after step {step.number}, layer {layer.id}"
            raise SystemExit(f"FAILED cache: {name} is wrong in {where}")


def check_inputs(step: Step, inputs: Any, given: Any) -> None:
    for (path, before), after in zip(
        tree_leaves_with_path(inputs), tree_leaves(given), strict=True
    ):
        changed = ~torch.isclose(before, after, rtol=0, atol=0, equal_nan=True)
        if "'out'" not in keystr(path) and changed.any():
            where = changed.nonzero()[0].tolist()
            raise SystemExit(f"FAILED inputs: step {step.number} changed {keystr(path)} at {where}")


def canary(tensor: Tensor) -> int:
    """A number that FP8 holds too, or a valid page id, length and offset."""
    return 448 if tensor.is_floating_point() else 1


def check_guards(step: Step, tensors: Any) -> None:
    """With the tensors erased, their buffers must hold nothing but canaries."""
    for tensor in tree_leaves(tensors):
        tensor.fill_(canary(tensor))
    for path, tensor in tree_leaves_with_path(tensors):
        buffer = tensor.new_empty(0).set_(tensor.untyped_storage())
        if count := int((buffer.half() != canary(tensor)).sum()):
            where = f"{count} elements next to {keystr(path)}"
            raise SystemExit(f"FAILED guards: step {step.number} wrote {where}")


class Canaries(TorchDispatchMode):
    """Puts canaries behind each tensor that is allocated, also inside a library's operators."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.type.upper()))
        self.guarded: list[tuple[str, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten":
            with self:
                result = op.redispatch(self.keys, *args, **kwargs or {})
            if isinstance(result, list):  # which may hold no undefined tensor
                result = [torch.empty(0) if x is None else x for x in result]
            return result
        new = op(*args, **kwargs or {})
        if any(word in op.name() for word in ("empty", "zeros", "full")) and new.numel():
            storage, size = new.untyped_storage(), new.untyped_storage().nbytes()
            storage.resize_(size + 2**20)
            canaries = new.new_empty(0, dtype=torch.uint8).set_(storage)[size:]
            self.guarded.append((f"{new.dtype} {list(new.shape)}", canaries.fill_(0xA5)))
        return new

    def check(self) -> None:
        for name, canaries in self.guarded:
            if (canaries != 0xA5).any():
                raise SystemExit(f"FAILED guards: it wrote past the end of its own {name} tensor")
