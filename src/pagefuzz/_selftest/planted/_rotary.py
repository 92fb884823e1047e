"""Rotary embeddings that are fused into the cache write and the kernel."""

from dataclasses import replace

import torch
from torch import Tensor

from pagefuzz import Batch, Layer
from pagefuzz._selftest.planted._base import Base, KernelRow
from pagefuzz._selftest.planted._catalog import fault, patch


@fault("correct-rotary")
class Rotary(Base):
    """Rotates keys as it writes them and queries as it loads them, as complex numbers."""

    supports = replace(Base.supports, rotary=["neox", "interleaved", "partial"])

    def start(self) -> None:
        self.key_positions = torch.zeros(self.limits.max_tokens, dtype=torch.int64)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        positions = [
            max(0, p) for row in batch.rows for p in range(row.kv_len - row.q_len, row.kv_len)
        ]
        self.key_positions[: len(positions)] = torch.tensor(positions)

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        super().append(layer, slots, self.rotated(layer, k, self.key_positions[: len(k)]), v)

    def queries(self, row: KernelRow) -> Tensor:
        q = self.rotated(row.layer, row.args.q[row.tokens], self.query_positions(row))
        return q.transpose(0, 1).float()

    def query_positions(self, row: KernelRow) -> Tensor:
        return self.positions(row)[:, 0]

    def is_interleaved(self, layer: Layer) -> bool:
        return layer.rotary == "interleaved"

    def rotated(self, layer: Layer, vectors: Tensor, positions: Tensor) -> Tensor:
        if not layer.rotary:
            return vectors
        angles = torch.complex(*self.model.cos_sin[layer.id][positions, None].tensor_split(2, -1))
        channels = torch.arange(2 * angles.shape[-1])
        pairs = channels.view(-1, 2) if self.is_interleaved(layer) else channels.view(2, -1).T
        turned = torch.view_as_complex(vectors[..., pairs].float().contiguous()) * angles
        vectors = vectors.clone()
        vectors[..., pairs] = torch.view_as_real(turned).to(vectors.dtype)
        return vectors


@patch(Rotary.query_positions, ["wrong_query"], q_len=2, kv_len=3)
def rotary_from_chunk_start(self: Rotary, row: KernelRow) -> Tensor:
    """A prefill rotates its queries by their index in the chunk, and forgets the context."""
    return row.arange(0, row.q_len) if row.q_len > 1 else Rotary.query_positions(self, row)


@patch(Rotary.is_interleaved, ["wrong_write"], kv_len=2)
def rotary_style_of_first_layer(self: Rotary, layer: Layer) -> bool:
    """Every layer pairs its channels as the first one does."""
    return self.layers[0].rotary == "interleaved"


@patch(Rotary.plan, ["wrong_write"], kv_len=2)
def rotary_positions_not_refreshed(self: Rotary, batch: Batch) -> None:
    """Before a replay, it leaves the keys' positions as they were."""
    (Base if batch.bucket and not batch.is_capture else Rotary).plan(self, batch)
