"""Makes a `Call` of a user's arguments. Outside the contract, any answer would mislead."""

from typing import Any

import numpy as np
from torch import Tensor

from pagefuzz.oracle._call import Call, Ints, Queries, by_head
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD, conflicts_of, features_of


def checked_call(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    q_indptr: Tensor,
    scale: float,
    *,
    mask: Tensor | None = None,
    selected: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    **options: Any,
) -> Call:
    """`options` are fields of `Layer`."""
    (_, q_heads, head_dim), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    options = {field: _checked_option(field, value) for field, value in options.items()}
    layer = Layer(
        id=0, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim, scale=scale, **options
    )
    lengths, offsets = (np.array(each.tolist(), dtype=np.int64) for each in (kv_lens, q_indptr))
    token = np.arange(offsets[-1])
    rows = offsets[1:].searchsorted(token, side="right")
    shift = (lengths - offsets[1:])[rows]
    if layer.window_right is not None and layer.causal:
        raise ValueError("window_right needs causal=False")
    if selected is not None:
        _check_selection(layer, selected[: offsets[-1]], lengths[rows], mask)
    row_start = None if mask is None and selected is None else shift + offsets[rows]
    queries = Queries.of(layer, token, shift + token, lengths[rows], row_start)
    for row, (q_len, kv_len) in enumerate(zip(np.diff(offsets), lengths, strict=True)):
        if 0 < kv_len < q_len:
            raise ValueError(f"kv_lens[{row}] is {kv_len}, but includes the row's {q_len} queries")
        if q_len and kv_len:
            first_page = queries.first[offsets[row]] // page_size
            if bool((page_table[row, first_page : -(-kv_len // page_size)] < 0).any()):
                raise ValueError(f"page_table[{row}] has a negative entry that a query sees")
    k_scale = _checked_scale("k_scale", k_scale, k_cache)
    v_scale = _checked_scale("v_scale", v_scale, v_cache)
    caches = (k_cache, v_cache, page_table)
    return Call(layer, q, *caches, offsets, queries, mask, k_scale, v_scale, selected)


def _checked_scale(name: str, scale: float | Tensor, cache: Tensor) -> float | Tensor:
    if not isinstance(scale, Tensor):
        return scale
    if scale.numel() not in (1, kv_heads := cache.shape[2]):
        raise ValueError(f"{name} has {scale.numel()} scales, for {kv_heads} KV heads")
    return by_head(scale.to(cache.device).flatten().expand(kv_heads))


def _check_selection(layer: Layer, selected: Tensor, kv_lens: Ints, mask: Tensor | None) -> None:
    if mask is not None or any(each.field in conflicts_of("topk") for each in features_of(layer)):
        raise ValueError("selected is the whole rule, so it takes no mask, edge or distance bias")
    lists = np.sort(selected.cpu().numpy())
    is_repeated = ((lists[:, 1:] == lists[:, :-1]) & (lists[:, 1:] >= 0)).any(1)
    for token in np.flatnonzero(is_repeated | (lists[:, -1] >= kv_lens) | (lists[:, 0] < -1)):
        raise ValueError(f"selected[{token}] must list distinct positions of its row, or -1")


def _checked_option(field: str, value: Any) -> Any:
    feature = BY_FIELD[field]
    if value is None:
        return None
    if feature.per_head:
        return tuple(value.tolist() if isinstance(value, Tensor) else map(float, value))
    # For a count of keys, libraries write "off" as 0 or -1.
    if feature.limits and isinstance(feature.examples[0], int) and value < feature.limits[0]:
        least = f"the least is {feature.limits[0]} and None is off"
        raise ValueError(f"{field} is {value}, but {least}. {feature.rule}")
    return value
