"""Head sizes, groups and lengths that do not fill a tile."""

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, Pair, State
from pagefuzz._selftest.planted._catalog import patch


@patch(Base.logits, ["wrong_layout"])
def head_size_72(self: Base, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
    """Past 64 channels, q·k covers only whole vectors of 16, so a head of 72 loses 8."""
    size = row.layer.head_dim
    covered = size // 16 * 16 if size > 64 else size
    return Base.logits(self, row, q[..., :covered], k[..., :covered])


@patch(Base.logits, ["wrong_scale"])
def scale_of_padded_head(self: Base, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
    """Pads heads of 80 and 96 to 128, and takes the default scale from the padded size."""
    size = row.layer.head_dim
    padded = size in (80, 96) and row.layer.scale == size**-0.5
    return Base.logits(self, row, q * (size / 128) ** 0.5 if padded else q, k)


@patch(Base.load, ["wrong_kv_head"])
def group_of_7(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Rounds a group of 7 up to 8 when it looks for a query head's KV head."""
    k, v = Base.load(self, row, pages, slots)
    if row.layer.group != 7:
        return k, v
    heads = row.arange(0, row.layer.q_heads) // 8
    return k[heads], v[heads]


@patch(Base.load, ["wrong_layout", "wrong_kv_head"])
def value_heads_at_key_pitch(self: Base, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
    """Steps from one V head to the next by K's head size, which matters where the two differ."""
    (k, v), layer = Base.load(self, row, pages, slots), row.layer
    if layer.head_dim == layer.value_dim:
        return k, v
    flat = v.transpose(0, 1).flatten(1)
    starts = row.arange(0, layer.kv_heads)[:, None] * layer.head_dim
    return k, flat[:, (starts + row.arange(0, layer.value_dim)) % flat.shape[1]].transpose(0, 1)


@patch(Base.queries, ["wrong_query"], q_len=2)
def packed_group_order(self: Base, row: KernelRow) -> Tensor:
    """A group of 3 or 5 that fits a tile of 16 is packed by token and unpacked by head."""
    q, layer = Base.queries(self, row), row.layer
    if layer.group not in (3, 5) or layer.group * row.q_len > 16:
        return q
    by_token = q.reshape(layer.kv_heads, layer.group, row.q_len, -1).transpose(1, 2)
    return by_token.reshape(q.shape)


@patch(Base.visible, ["missed_keys"], q_len=129, kv_len=129)
def second_query_tile(self: Base, row: KernelRow, keys: Tensor) -> Tensor:
    """The first query of each later tile of 128 does not see its own key."""
    seen = Base.visible(self, row, keys)
    seen[128::128] &= keys != self.positions(row)[128::128]
    return seen


@patch(Base.keys, ["missed_keys"], kv_len=2049)
def key_2048(self: Base, row: KernelRow) -> Tensor:
    """Loses key 2048, where its ring of 16 tiles first wraps."""
    keys = Base.keys(self, row)
    return keys[keys != 2048]


@patch(Base.bias, ["missed_keys"], kv_len=5376)
def last_head_loses_tile_edge(self: Base, row: KernelRow, logits: Tensor, keys: Tensor) -> Tensor:
    """The last query head alone loses the last key of tile 55, with tiles of 96."""
    logits[-1].masked_fill_(keys == 56 * 96 - 1, -torch.inf)
    return logits


@patch(Base.keys, ["missed_keys"], kv_len=1025)
def lone_key_in_last_tile(self: Base, row: KernelRow) -> Tensor:
    """Past 1024 keys, it skips a last tile of 128 that holds only one."""
    keys = Base.keys(self, row)
    return keys[:-1] if row.kv_len > 1024 and row.kv_len % 128 == 1 else keys


@patch(Base.store, ["stray_write"], q_len=31, kv_len=31)
def store_past_output(self: Base, row: KernelRow, state: State) -> None:
    """A last tile of 31 queries is stored as 32, and its first vector lands past the output."""
    Base.store(self, row, state)
    out = row.args.out
    if row.q_len % 32 == 31 and row.tokens.stop == len(out) and not self.is_padding(row):
        out.as_strided((8,), (1,), out.storage_offset() + out.numel()).zero_()
