"""Recipe 1's queries. Changing a number here changes what stored fixtures mean.

Random queries average one wrong token away. An aimed query is a sum of two keys, so nearly all
its weight falls on them: keys at edges, which it must see, or keys that it must not.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz._data import comb
from pagefuzz._data.rows import ragged
from pagefuzz._data.selections import selected
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.tokens import NAN, Ints, token_ids
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer, Pool

TILES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_LARGEST_ELEMENT = 32768.0
FLAT_HEAD, PLAIN_HEAD, SINGLE_TARGET = 0, 1, 2


class Aims(NamedTuple):
    # `[queries, q_heads, 2]` tokens.
    targets: Ints | Tensor
    # `[queries, q_heads, 1]` each: how much of the targets' keys, and of a plain vector.
    of_keys: Tensor
    of_plain: Tensor


def queries(vectors: Vectors, timeline: Timeline, tokens: slice) -> Tensor:
    """`[tokens, q_heads, head_dim]`. Padding gets plain vectors."""
    data, layer, identities = vectors.data, vectors.layer, timeline.new_tokens[tokens]
    q = vectors.plain_queries(np.where(identities == NAN, -1, identities)).float()
    if data.queries in ("aimed", "comb"):
        shaped = _aimed if data.queries == "aimed" else _combed
        rows, positions = timeline.rows.of_token[tokens], timeline.rows.positions[tokens]
        if (is_live := rows >= 0).all():
            q = shaped(vectors, q, timeline, rows, positions)
        else:
            live = upload(np.flatnonzero(is_live), q.device)
            q[live] = shaped(vectors, q[live], timeline, rows[is_live], positions[is_live])
    if data.queries == "flat" or data.gain != 1:
        q *= 0.0 if data.queries == "flat" else data.gain
    if vectors.anchor:
        q[..., 0] = data.logit_shift / layer.scale / vectors.anchor
    return q.clamp_(-_LARGEST_ELEMENT, _LARGEST_ELEMENT).to(vectors.dtype)


def _combed(
    vectors: Vectors, plain: Tensor, timeline: Timeline, rows: Ints, positions: Ints
) -> Tensor:
    layer, q_lens, kv_lens = vectors.layer, timeline.rows.q_lens, timeline.rows.kv_lens
    # The most keys that any query of a row looks back over.
    distinct, inverse = np.unique(rows, return_inverse=True)
    part, index = ragged(q_lens[distinct])
    kv_len = kv_lens[distinct][part]
    position, keys = kv_len - 1 - index, np.zeros_like(distinct)
    np.maximum.at(keys, part, position + 1 - key_range(layer, position, kv_len)[0])
    keys = keys.clip(max=layer.topk) if layer.topk else keys
    dtype, seed, from_end = (
        timeline.scenario.dtype,
        vectors.data.seed,
        kv_lens[rows] - 1 - positions,
    )
    signs = _comb_signs(layer, dtype, seed, keys[inverse], q_lens[rows], from_end, plain.device)
    return pad(signs.mul_(comb.TOOTH / layer.scale), (layer.head_dim - signs.shape[-1], 0))


def _comb_signs(
    layer: Layer,
    dtype: str,
    seed: int,
    keys: Ints,
    q_lens: Ints,
    from_end: Ints,
    device: torch.device,
) -> Tensor:
    """`[queries, q_heads, channels]` for the last channels: 1, -1, or 0 where it is not needed."""
    bits = np.frexp((keys - 1) // comb.keys_counted(layer, dtype))[1].clip(max=comb.MOST_BITS)
    columns = np.array([bits, q_lens, seed + from_end])[..., None]
    used, stride, start = upload(columns, device).unbind()
    patterns = start.addcmul(torch.arange(layer.q_heads, device=device), stride)
    table = _sign_table(min(comb.MOST_BITS, layer.head_dim - 1), device)
    return table[used, patterns % 2**comb.MOST_BITS]


@cache
def _sign_table(count: int, device: torch.device) -> Tensor:
    """By the number of bits that are used, and by pattern."""
    channels, patterns = np.arange(count)[::-1], np.arange(2**comb.MOST_BITS)[:, None]
    is_used = channels < np.arange(comb.MOST_BITS + 1)[:, None, None]
    return upload(((1 - 2 * (patterns >> channels & 1)) * is_used).astype(np.float32), device)


def _aimed(
    vectors: Vectors, plain: Tensor, timeline: Timeline, rows: Ints, positions: Ints
) -> Tensor:
    layer, aims = vectors.layer, _aims
    if vectors.is_fused and not layer.topk:
        from pagefuzz._data.fused import aims
    targets, of_keys, of_plain = aims(vectors, timeline, rows, positions)
    keys = vectors.keys(targets.reshape(len(rows), layer.kv_heads, 2 * layer.group))
    summed = keys.view(*targets.shape, layer.head_dim).sum(2, dtype=plain.dtype)
    return summed.mul_(of_keys).addcmul_(plain, of_plain)


def _aims(vectors: Vectors, timeline: Timeline, rows: Ints, positions: Ints) -> Aims:
    layer, columns = vectors.layer, timeline.rows
    # Counting from the row's end keeps each head's kind of aim while a shrinker cuts lengths.
    from_end = columns.kv_lens[rows] - 1 - positions
    bits = vectors.aim_hashes(token_ids(columns.requests[rows], from_end))

    rows = rows[:, None, None]
    kv_len, covered = columns.kv_lens[rows], columns.mask_widths[rows]
    first, last = key_range(layer, positions[:, None, None], kv_len)
    targets = target_positions(bits, first, last, kv_len, columns.q_lens[rows], timeline.pool)
    if covered.any():
        # A mask has its edges anywhere, so half the targets are spread over all that it covers.
        spread = kv_len - 1 - (bits >> 24) % np.maximum(covered, 1)
        targets = np.where((covered > 0) & (bits >> 15 & 1 > 0), spread, targets)
    if layer.topk:
        # Half the targets are selected. Most others are then keys that it must not see.
        lists = selected(layer, columns.requests[rows.ravel()], positions, kv_len.ravel())
        entries = np.choose(bits >> 13 & 3, [0, layer.topk - 1, *[(bits >> 24) % layer.topk] * 2])
        listed = lists[np.arange(len(lists))[:, None, None], entries]
        targets = np.where((listed >= 0) & (bits >> 15 & 1 > 0), listed, targets)
    style = bits[..., :1] >> 56 & 7
    targets = np.where(style == SINGLE_TARGET, targets[..., :1], targets)
    weights = np.stack(
        [(style > PLAIN_HEAD) * strength(layer, last - first + 1), style == PLAIN_HEAD]
    )
    of_keys, of_plain = upload(weights.astype(np.float32), vectors.device)
    return Aims(_tokens_at(timeline, rows, targets), of_keys, of_plain)


def _tokens_at(timeline: Timeline, rows: Ints, positions: Ints) -> Ints:
    steps, size = timeline.rows.steps[rows], timeline.pool.page_size
    places, slots = np.divmod(positions, size)
    pages = timeline.pages_at(rows, np.minimum(places, timeline.widths[steps] - 1))
    # An entry of -1 stands for the first page that any table names.
    return timeline.tokens_at(steps, np.maximum(pages, timeline.pages[0]) * size + slots)


def strength(layer: Layer, visible: Ints) -> np.ndarray:
    """Puts a target's logit near ln(visible) + 2, so that it outweighs all other keys together."""
    bit_length = np.frexp(visible)[1]
    factors: np.ndarray = (0.7 * bit_length + 2) / (layer.scale * layer.head_dim)
    return factors


def target_positions(
    bits: Ints, first: Ints, last: Ints, kv_len: Ints, q_len: Ints, pool: Pool
) -> Ints:
    kind, side, pick, draw = bits & 15, bits >> 4 & 1, bits >> 5 & 1023, bits >> 16 & (2**32 - 1)
    visible = last - first + 1
    anywhere = first + draw % visible

    block = pool.page_size * pool.pages_per_block
    units = np.array([pool.page_size, pool.page_size, block, *TILES])
    unit = units[pick % len(units)]
    unit = np.where(unit > last, pool.page_size, unit)
    # Splits are often rounded up to whole tiles.
    splits, rounding = 2 + pick % 7, np.array([1, pool.page_size, 64, 128])[pick >> 8]
    split = -(-kv_len // (splits * rounding)) * rounding

    must_see = [
        last,
        last,
        first,
        last - 1 - pick % 3,
        kv_len - q_len - side,
        last // unit * unit - side,
        last // unit * unit - side,
        (first // unit + 1) * unit - side,
        anywhere // unit * unit - side,
        split * (1 + draw % (splits - 1)) - side,
        anywhere,
        anywhere,
    ]
    must_not_see = [
        last + 1,
        np.where(first > 0, first - 1, kv_len),
        kv_len + side * (draw % (2 * pool.page_size)),
        np.where(side & (first > 0), draw % np.maximum(first, 1), last + 1 + draw % 64),
    ]
    # Several times as quick as `np.choose`.
    choices = np.empty((len(must_see) + len(must_not_see), *kind.shape), dtype=np.int32)
    for choice, positions in zip(choices, (*must_see, *must_not_see), strict=True):
        choice[...] = positions
    chosen = choices.take(kind * kind.size + np.arange(kind.size).reshape(kind.shape))
    return np.where(kind < len(must_see), chosen.clip(first, last), chosen)
