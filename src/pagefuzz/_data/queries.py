"""Recipe 1's queries. Changing a number here changes what stored fixtures mean.

Random queries average one wrong token away. An aimed query is a sum of two keys, so nearly all
its weight falls on them: keys at edges, which it must see, or keys that it must not.
"""

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz._data import comb
from pagefuzz._data.timeline import Timeline
from pagefuzz._data.tokens import NAN, Ints, token_ids
from pagefuzz._data.upload import upload
from pagefuzz._data.vectors import Vectors
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer, Pool

_TILES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_LARGEST_ELEMENT = 32768.0
_FLAT_HEAD, _PLAIN_HEAD, _SINGLE_TARGET = 0, 1, 2


def queries(vectors: Vectors, timeline: Timeline, steps: range) -> Tensor:
    """`[tokens, q_heads, head_dim]`, for the steps end to end. Padding gets plain vectors."""
    data, layer, states = vectors.data, vectors.layer, [timeline.steps[i] for i in steps]
    tokens = np.concatenate([state.written_tokens for state in states])
    q = vectors.plain_queries(np.where(tokens == NAN, -1, tokens)).float()
    if data.queries in ("aimed", "comb"):
        shaped = _aimed if data.queries == "aimed" else _combed
        is_live = np.concatenate([state.written_cells >= 0 for state in states])
        if is_live.all():
            q = shaped(vectors, q, timeline, steps)
        else:
            live = upload(np.flatnonzero(is_live), q.device)
            q[live] = shaped(vectors, q[live], timeline, steps)
    if data.queries == "flat" or data.gain != 1:
        q *= 0.0 if data.queries == "flat" else data.gain
    if vectors.anchor:
        q[..., 0] = data.logit_shift / layer.scale / vectors.anchor
    return q.clamp_(-_LARGEST_ELEMENT, _LARGEST_ELEMENT).to(vectors.dtype)


def _live_queries(q_lens: Ints, requests: Ints) -> tuple[Ints, Ints]:
    """Each one's row, and how far it is from that row's end."""
    rows = np.arange(len(q_lens)).repeat(q_lens)
    from_end = q_lens.cumsum()[rows] - 1 - np.arange(len(rows))
    return rows[requests[rows] >= 0], from_end[requests[rows] >= 0]


def _combed(vectors: Vectors, plain: Tensor, timeline: Timeline, steps: range) -> Tensor:
    layer, (q_lens, kv_lens, requests) = vectors.layer, timeline.columns(steps)
    rows, from_end = _live_queries(q_lens, requests)
    position = kv_lens[rows] - 1 - from_end
    # The most keys that any query of a row looks back over.
    keys = np.zeros_like(kv_lens)
    np.maximum.at(keys, rows, position + 1 - key_range(layer, position, kv_lens[rows])[0])
    dtype, seed = timeline.scenario.dtype, vectors.data.seed
    signs = comb.signs(layer, dtype, seed, keys[rows], q_lens[rows], from_end)
    pattern = upload((signs * (comb.TOOTH / layer.scale)).astype(np.float32), plain.device)
    return pad(pattern, (layer.head_dim - signs.shape[-1], 0))


def _aimed(vectors: Vectors, plain: Tensor, timeline: Timeline, steps: range) -> Tensor:
    layer, pool = vectors.layer, timeline.pool
    q_lens, kv_lens, requests = timeline.columns(steps)
    rows, from_end = _live_queries(q_lens, requests)
    # Counting from the row's end keeps each head's kind of aim while a shrinker cuts lengths.
    bits = vectors.aim_hashes(token_ids(requests[rows], from_end))

    rows, from_end = rows[:, None, None], from_end[:, None, None]
    position = kv_lens[rows] - 1 - from_end
    first, last = key_range(layer, position, kv_lens[rows])
    targets = _targets(bits, first, last, kv_lens[rows], q_lens[rows], pool)
    masks = [
        each for i in steps for each in (*(r.mask for r in timeline.scenario.steps[i].rows), None)
    ]
    if any(masks):
        # A mask has its edges anywhere, so half the targets are spread over all that it covers.
        covered = np.array([len(mask[0]) if mask else 0 for mask in masks])[rows]
        spread = kv_lens[rows] - 1 - (bits >> 24) % np.maximum(covered, 1)
        targets = np.where((covered > 0) & (bits >> 15 & 1 > 0), spread, targets)
    style = bits[..., :1] >> 56 & 7
    targets = np.where(style == _SINGLE_TARGET, targets[..., :1], targets)

    kv_heads = np.arange(layer.q_heads)[:, None] // layer.group
    keys = vectors.keys_of_heads(_tokens_at(timeline, steps, rows, targets), kv_heads).float()

    weights = np.stack(
        [(style > _PLAIN_HEAD) * _strength(layer, last - first + 1), style == _PLAIN_HEAD]
    )
    of_keys, of_plain = upload(weights.astype(np.float32), plain.device)
    return (keys[:, :, 0] + keys[:, :, 1]).mul_(of_keys).add_(plain * of_plain)


def _tokens_at(timeline: Timeline, steps: range, rows: Ints, positions: Ints) -> Ints:
    """`rows` rise, and count as in `Timeline.columns`."""
    tokens, first_row, page_size = [], 0, timeline.pool.page_size
    for state in (timeline.steps[index] for index in steps):
        count, width = state.table.shape
        own = slice(*np.searchsorted(rows[:, 0, 0], [first_row, first_row + count]))
        places, slots = np.divmod(positions[own], page_size)
        pages = state.cell_pages[rows[own] - first_row, places.clip(0, width - 1)]
        tokens.append(state.contents[pages * page_size + slots])
        first_row += count + 1
    return np.concatenate(tokens)


def _strength(layer: Layer, visible: Ints) -> np.ndarray:
    """Puts a target's logit near ln(visible) + 2, so that it outweighs all other keys together."""
    bit_length = np.frexp(visible)[1]
    strength: np.ndarray = (0.7 * bit_length + 2) / (layer.scale * layer.head_dim)
    return strength


def _targets(bits: Ints, first: Ints, last: Ints, kv_len: Ints, q_len: Ints, pool: Pool) -> Ints:
    kind, side, pick, draw = bits & 15, bits >> 4 & 1, bits >> 5 & 1023, bits >> 16 & (2**32 - 1)
    visible = last - first + 1
    anywhere = first + draw % visible

    block = pool.page_size * pool.pages_per_block
    units = np.array([pool.page_size, pool.page_size, block, *_TILES])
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
