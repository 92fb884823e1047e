"""A correct attention backend for a CPU, built as an engine's is. The faults subclass it.

`plan` gives each request a line of a persistent page table and cuts the step into blocks of work.
The kernel reads both from tensors, so a graph sees only what `plan` left at the captured addresses.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from kernel import Block, paged_attention
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports

SMS = 132
MAX_DECODE_QUERIES = 4
MIN_SPLIT_KEYS, MAX_SPLITS = 256, 64
QUERY_TILE, CONTEXT_CHUNK = 128, 4096


class Sequence(NamedTuple):
    """A live row: its line of the page table, and where its queries start in `q`."""

    request: int
    line: int
    token: int
    q_len: int
    kv_len: int

    @property
    def context(self) -> int:
        return self.kv_len - self.q_len

    @property
    def is_decode(self) -> bool:
        return self.q_len <= MAX_DECODE_QUERIES


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Engine:
    supports = Supports(
        devices=["cpu"],
        cache_dtypes=["float8_e4m3fn", "float8_e5m2"],
        graphs=True,
        window=True,
        scratch_page=True,
    )
    min_lines = 1

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.pools, self.cache, self.limits = model.pools, cache, limits
        self.layers = [layer for layer in model.layers if layer.kv_heads]
        self.depth = {layer.id: depth for depth, layer in enumerate(self.layers)}
        self.steps = 0

        self.capacity = max(self.min_lines, limits.max_rows)
        self.lines: dict[int, int] = {}
        self.free_lines = list(range(self.capacity))
        widths = (ceil_div(limits.max_kv_len, pool.page_size) for pool in self.pools)
        self.tables = [torch.zeros(self.capacity, width, dtype=torch.int32) for width in widths]

        tiles = limits.max_rows + limits.max_tokens // QUERY_TILE
        blocks = limits.max_rows * MAX_SPLITS + tiles * (limits.max_kv_len // CONTEXT_CHUNK + 2)
        self.groups = {self.group_of(layer): layer for layer in self.layers}
        self.work = {group: torch.zeros(blocks, len(Block._fields)).long() for group in self.groups}
        self.work_size = {group: torch.tensor(0) for group in self.groups}
        self.setup()

    def setup(self) -> None:
        """Makes a subclass's own state."""

    def group_of(self, layer: Layer) -> Hashable:
        """Layers of one group share a schedule."""
        return layer.q_heads, layer.kv_heads, self.window(layer)

    def plan(self, batch: Batch) -> None:
        self.batch = batch
        self.steps += not batch.is_capture
        self.sequences = self.admit(batch)
        self.update_tables(batch)
        for group, layer in self.groups.items():
            blocks = self.schedule(layer, self.sequences)
            self.work_size[group].fill_(len(blocks))
            if blocks:
                self.work[group][: len(blocks)] = torch.tensor(blocks)

    def admit(self, batch: Batch) -> list[Sequence]:
        for request in sorted(self.lines.keys() - {row.request for row in batch.rows}):
            self.release(request)
        sequences, token = [], 0
        for row in batch.rows:
            if row.request is not None:
                if row.request not in self.lines:
                    self.lines[row.request] = self.allocate(row.request)
                line = self.lines[row.request]
                sequences.append(Sequence(row.request, line, token, row.q_len, row.kv_len))
            token += row.q_len
        return sequences

    def allocate(self, request: int) -> int:
        return self.free_lines.pop()

    def release(self, request: int) -> None:
        self.free_lines.append(self.lines.pop(request))

    def update_tables(self, batch: Batch) -> None:
        live = [index for index, row in enumerate(batch.rows) if not row.is_padding]
        lines = [sequence.line for sequence in self.sequences]
        for table, pages in zip(self.tables, batch.page_tables, strict=True):
            width = min(table.shape[1], pages.shape[1])
            table[lines, :width] = pages[live, :width]

    def schedule(self, layer: Layer, sequences: list[Sequence]) -> list[Block]:
        decodes = [each for each in sequences if each.q_len and each.is_decode]
        prefills = [each for each in sequences if not each.is_decode]
        blocks = self.schedule_decodes(layer, decodes) if decodes else []
        return blocks + [block for each in prefills for block in self.tile(layer, each)]

    def schedule_decodes(self, layer: Layer, decodes: list[Sequence]) -> list[Block]:
        splits = self.num_splits(layer, len(decodes))
        return [block for each in decodes for block in self.split(layer, each, splits)]

    def num_splits(self, layer: Layer, rows: int) -> int:
        """Aims at two waves of blocks, unless the batch fills one as it is."""
        blocks = rows * layer.kv_heads
        return 1 if blocks >= SMS else min(MAX_SPLITS, ceil_div(2 * SMS, blocks))

    def split(self, layer: Layer, sequence: Sequence, splits: int) -> list[Block]:
        first, end = self.first_key(layer, sequence.context), sequence.kv_len
        size = max(MIN_SPLIT_KEYS, ceil_div(end - first, splits))
        queries = sequence.line, sequence.token, sequence.q_len, sequence.context
        return [Block(*queries, start, min(start + size, end)) for start in range(first, end, size)]

    def tile(self, layer: Layer, sequence: Sequence, size: int = QUERY_TILE) -> list[Block]:
        """For each tile of queries: the earlier context in chunks, then the new tokens."""
        blocks, context = [], sequence.context
        for offset in range(0, sequence.q_len, size):
            count, position = min(size, sequence.q_len - offset), context + offset
            queries = sequence.line, sequence.token + offset, count, position
            first = self.first_key(layer, position)
            for start in range(first, context, CONTEXT_CHUNK):
                blocks.append(Block(*queries, start, min(start + CONTEXT_CHUNK, context)))
            blocks.append(Block(*queries, max(first, context), position + count))
        return blocks

    def slots(self, layer: Layer) -> Tensor:
        return self.batch.slots[layer.pool]

    def scales(self, layer: Layer) -> tuple[float, float]:
        return (layer.k_scale, layer.v_scale) if layer.cache_dtype else (1.0, 1.0)

    def window(self, layer: Layer) -> int | None:
        return layer.window

    def first_key(self, layer: Layer, position: int) -> int:
        window = self.window(layer)
        return max(0, position + 1 - window) if window else 0

    def quantize(self, new: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        """Rounds to nearest, ties to even, and saturates."""
        largest = torch.finfo(dtype).max
        return (new.float() / scale).clamp(-largest, largest).to(dtype)

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        pool, slots = self.pools[layer.pool], self.slots(layer)
        # A graph cannot skip padding tokens (slot -1), so they go to the scratch page.
        slots = torch.where(slots < 0, pool.scratch_page * pool.page_size, slots)
        places = slots // pool.page_size, slots % pool.page_size
        for cache, new, scale in zip(self.cache[layer.id], (k, v), self.scales(layer), strict=True):
            cache[places] = self.quantize(new, scale, cache.dtype) if layer.cache_dtype else new

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        group, (k_scale, v_scale) = self.group_of(layer), self.scales(layer)
        metadata = self.tables[layer.pool], self.work[group], self.work_size[group]
        result, lse = paged_attention(
            q, *self.cache[layer.id], *metadata, layer.scale * k_scale, self.window(layer)
        )
        return out.copy_(result * v_scale), lse
