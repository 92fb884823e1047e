"""Head sizes, groups and lengths that do not fill a tile."""

import torch
from torch import Tensor

from pagefuzz._selftest.planted._base import Base, KernelRow, State
from pagefuzz._selftest.planted._catalog import fault


@fault("head-size-72", ["wrong_layout"])
class HeadSize72(Base):
    """Past 64 channels, q·k covers only whole vectors of 16, so a head of 72 loses 8."""

    def logits(self, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
        size = row.layer.head_dim
        covered = size // 16 * 16 if size > 64 else size
        return super().logits(row, q[..., :covered], k[..., :covered])


@fault("scale-of-padded-head", ["wrong_scale"])
class ScaleOfPaddedHead(Base):
    """Pads heads of 80 and 96 to 128, and takes the default scale from the padded size."""

    def logits(self, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
        size = row.layer.head_dim
        padded = size in (80, 96) and row.layer.scale == size**-0.5
        return super().logits(row, q * (size / 128) ** 0.5 if padded else q, k)


@fault("group-of-7", ["wrong_kv_head"])
class GroupOf7(Base):
    """Rounds a group of 7 up to 8 when it looks for a query head's KV head."""

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        k, v = super().load(row, pages, slots)
        if row.layer.group != 7:
            return k, v
        heads = row.arange(0, row.layer.q_heads) // 8
        return k[heads], v[heads]


@fault("value-heads-at-key-pitch", ["wrong_layout", "wrong_kv_head"])
class ValueHeadsAtKeyPitch(Base):
    """Steps from one V head to the next by K's head size, which matters where the two differ."""

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        (k, v), layer = super().load(row, pages, slots), row.layer
        if layer.head_dim == layer.value_dim:
            return k, v
        flat = v.transpose(0, 1).flatten(1)
        starts = row.arange(0, layer.kv_heads)[:, None] * layer.head_dim
        return k, flat[:, (starts + row.arange(0, layer.value_dim)) % flat.shape[1]].transpose(0, 1)


@fault("packed-group-order", ["wrong_query"], q_len=2)
class PackedGroupOrder(Base):
    """A group of 3 or 5 that fits a tile of 16 is packed by token and unpacked by head."""

    def queries(self, row: KernelRow) -> Tensor:
        q, layer = super().queries(row), row.layer
        if layer.group not in (3, 5) or layer.group * row.q_len > 16:
            return q
        by_token = q.reshape(layer.kv_heads, layer.group, row.q_len, -1).transpose(1, 2)
        return by_token.reshape(q.shape)


@fault("second-query-tile", ["missed_keys"], q_len=129, kv_len=129)
class SecondQueryTile(Base):
    """The first query of each later tile of 128 does not see its own key."""

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        seen = super().visible(row, keys)
        seen[128::128] &= keys != self.positions(row)[128::128]
        return seen


@fault("key-2048", ["missed_keys"], kv_len=2049)
class Key2048(Base):
    """Loses key 2048, where its ring of 16 tiles first wraps."""

    def keys(self, row: KernelRow) -> Tensor:
        keys = super().keys(row)
        return keys[keys != 2048]


@fault("last-head-loses-tile-edge", ["missed_keys"], kv_len=5376)
class LastHeadLosesTileEdge(Base):
    """The last query head alone loses the last key of tile 55, with tiles of 96."""

    def bias(self, row: KernelRow, logits: Tensor, keys: Tensor) -> Tensor:
        logits[-1].masked_fill_(keys == 56 * 96 - 1, -torch.inf)
        return logits


@fault("lone-key-in-last-tile", ["missed_keys"], kv_len=1025)
class LoneKeyInLastTile(Base):
    """Past 1024 keys, it skips a last tile of 128 that holds only one."""

    def keys(self, row: KernelRow) -> Tensor:
        keys = super().keys(row)
        return keys[:-1] if row.kv_len > 1024 and row.kv_len % 128 == 1 else keys


@fault("store-past-output", ["stray_write"], q_len=31, kv_len=31)
class StorePastOutput(Base):
    """A last tile of 31 queries is stored as 32, and its first vector lands past the output."""

    def store(self, row: KernelRow, state: State) -> None:
        super().store(row, state)
        out = row.args.out
        if row.q_len % 32 == 31 and row.tokens.stop == len(out) and not self.is_padding(row):
            out.as_strided((8,), (1,), out.storage_offset() + out.numel()).zero_()
