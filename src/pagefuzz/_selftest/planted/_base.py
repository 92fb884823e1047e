"""A correct backend in small steps, so that a fault is a change to one of them.

`write`, `attend` and `prepare` are host code, which a graph runs only at capture. The rest, but for
`plan`, is the kernel: it works a row at a time, and sees the batch only in its `KernelArgs`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pagefuzz import Batch, KVCache, Layer, Limits, Model, Supports
from pagefuzz.backends._launch import launch

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True, kw_only=True)
class KernelArgs:
    layer: Layer
    q: Tensor
    cache: KVCache
    table: Tensor
    kv_lens: Tensor
    q_indptr: Tensor
    max_q_len: int
    in_graph: bool
    out: Tensor
    lse: Tensor
    mask: Tensor | None = None
    selected: Tensor | None = None


class KernelRow(NamedTuple):
    """One row of a call. Its queries are tokens `start` to `start + q_len`."""

    args: KernelArgs
    number: int
    start: int
    q_len: int
    kv_len: int
    pages: Tensor

    @property
    def layer(self) -> Layer:
        return self.args.layer

    @property
    def page_size(self) -> int:
        return self.args.cache.k.shape[1]

    @property
    def page_count(self) -> int:
        return -(-self.kv_len // self.page_size)

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.q_len)

    @property
    def first_key(self) -> int:
        """The first that any of its queries sees."""
        return max(0, self.kv_len - self.q_len + 1 - (self.layer.window or self.kv_len))

    def arange(self, start: int, end: int) -> Tensor:
        return torch.arange(start, max(start, end), device=self.pages.device)


class State(NamedTuple):
    """Attention over some keys: `[q_heads, q_len, dim]`, and its LSE, `[q_heads, q_len]`."""

    out: Tensor
    lse: Tensor


class Base:
    """Gathers each row's keys and takes one softmax in float32."""

    # Its kernel reads tensors from Python, which a CUDA graph cannot capture.
    supports = Supports(
        devices=["cpu"],
        head_dim_pairs=[(192, 128), (576, 512)],
        graphs=True,
        window=True,
        non_causal=True,
        softcap=True,
        sinks=True,
        tolerates=["nan_free_pages", "nan_tails", "negative_entries"],
    )
    # Keys in each KV split; None for no splitting.
    split: int | None = None

    def __init__(self, model: Model, cache: Mapping[int, KVCache], limits: Limits) -> None:
        self.model, self.cache, self.limits = model, cache, limits
        self.layers = [layer for layer in model.layers if layer.kv_heads]
        # What a fault keeps from one call to the next.
        self.kept: dict[object, Any] = {}
        self.start()

    def start(self) -> None:
        """Runs once, before the first plan."""

    def plan(self, batch: Batch) -> None:
        self.batch = batch

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        launch(self.append, layer, self.batch.slots[layer.pool], k, v)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Pair:
        args = self.prepare(layer, q, out)
        launch(self.kernel, args)
        return out, args.lse

    def prepare(self, layer: Layer, q: Tensor, out: Tensor) -> KernelArgs:
        return KernelArgs(
            layer=self.layer_to_run(layer),
            q=q,
            cache=self.cache_to_read(layer),
            table=self.batch.page_tables[layer.pool],
            kv_lens=self.batch.kv_lens,
            q_indptr=self.batch.q_indptr,
            max_q_len=self.batch.max_q_len,
            in_graph=self.batch.bucket is not None,
            out=out,
            lse=q.new_empty(q.shape[:2], dtype=torch.float32),
        )

    def layer_to_run(self, layer: Layer) -> Layer:
        return layer

    def cache_to_read(self, layer: Layer) -> KVCache:
        return self.cache[layer.id]

    def append(self, layer: Layer, slots: Tensor, k: Tensor, v: Tensor) -> None:
        live = slots >= 0
        slots, size = slots[live], self.model.pools[layer.pool].page_size
        for k_or_v, new in zip(self.cache[layer.id], (k, v), strict=True):
            k_or_v[slots // size, slots % size] = new[live]

    def kernel(self, args: KernelArgs) -> None:
        for row in self.rows(args):
            if row.q_len > 0:
                state = self.empty_state(row) if self.is_padding(row) else self.attend_row(row)
                self.store(row, state)

    def rows(self, args: KernelArgs) -> Iterator[KernelRow]:
        offsets = args.q_indptr.tolist()
        for number, kv_len in enumerate(args.kv_lens.tolist()):
            start, end = offsets[number : number + 2]
            yield KernelRow(args, number, start, end - start, kv_len, args.table[number])

    def is_padding(self, row: KernelRow) -> bool:
        scratch = self.model.pools[row.layer.pool].scratch_page
        return not row.kv_len or int(row.pages[row.page_count - 1]) == scratch

    def empty_state(self, row: KernelRow) -> State:
        shape = (row.layer.q_heads, row.q_len)
        lse = row.args.lse
        return State(lse.new_zeros((*shape, row.layer.value_dim)), lse.new_full(shape, -torch.inf))

    def attend_row(self, row: KernelRow) -> State:
        q = self.queries(row)
        states = [
            self.attend_keys(row, q, keys) for keys in self.splits(row, self.keys(row)) if len(keys)
        ]
        return self.add_sinks(row, self.merge(row, states) if states else self.empty_state(row))

    def queries(self, row: KernelRow) -> Tensor:
        """`[q_heads, q_len, dim]`"""
        return row.args.q[row.tokens].transpose(0, 1).float()

    def keys(self, row: KernelRow) -> Tensor:
        """The positions to load."""
        return row.arange(row.first_key, row.kv_len)

    def splits(self, row: KernelRow, keys: Tensor) -> list[Tensor]:
        return list(keys.split(self.split)) if self.split else [keys]

    def attend_keys(self, row: KernelRow, q: Tensor, keys: Tensor) -> State:
        k, v = self.load(row, *self.locate(row, keys))
        logits = self.bias(row, self.cap(row, self.logits(row, q, k)), keys)
        return self.softmax(row, self.mask(row, logits, self.visible(row, keys)), v)

    def locate(self, row: KernelRow, keys: Tensor) -> Pair:
        """The page and slot of each key. A key past the table gets its last entry."""
        entries = (keys // row.page_size).clamp_(max=len(row.pages) - 1)
        return row.pages[entries], keys % row.page_size

    def load(self, row: KernelRow, pages: Tensor, slots: Tensor) -> Pair:
        """K and V, `[kv_heads, keys, dim]`."""
        k, v = (k_or_v[pages, slots].float().transpose(0, 1) for k_or_v in row.args.cache)
        return k, v

    def logits(self, row: KernelRow, q: Tensor, k: Tensor) -> Tensor:
        """`[q_heads, q_len, keys]`"""
        return by_group(q, k.mT).mul_(row.layer.scale)

    def cap(self, row: KernelRow, logits: Tensor) -> Tensor:
        cap = row.layer.softcap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def bias(self, row: KernelRow, logits: Tensor, keys: Tensor) -> Tensor:
        return logits

    def positions(self, row: KernelRow) -> Tensor:
        """Of the queries, `[q_len, 1]`."""
        return row.arange(row.kv_len - row.q_len, row.kv_len)[:, None]

    def visible(self, row: KernelRow, keys: Tensor) -> Tensor:
        """`[q_len, keys]`"""
        positions, layer = self.positions(row), row.layer
        seen = keys <= positions if layer.causal else (keys < row.kv_len).repeat(row.q_len, 1)
        return seen & (keys > positions - layer.window) if layer.window else seen

    def mask(self, row: KernelRow, logits: Tensor, visible: Tensor) -> Tensor:
        return logits.masked_fill_(~visible, -torch.inf)

    def softmax(self, row: KernelRow, logits: Tensor, v: Tensor) -> State:
        weights, lse = normalized(logits, -1)
        return State(by_group(weights, v), lse)

    def merge(self, row: KernelRow, states: list[State]) -> State:
        return merged(states)

    def add_sinks(self, row: KernelRow, state: State) -> State:
        if row.layer.sinks is None:
            return state
        sinks = state.lse.new_tensor(row.layer.sinks)[:, None].expand_as(state.lse)
        return merged([state, State(torch.zeros_like(state.out), sinks)])

    def store(self, row: KernelRow, state: State) -> None:
        row.args.out[row.tokens] = state.out.transpose(0, 1)
        row.args.lse[row.tokens] = state.lse.T


def by_group(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    """Multiplies each query head's matrix by its KV head's."""
    grouped = of_queries.reshape(len(of_keys), -1, of_queries.shape[-1])
    return torch.bmm(grouped, of_keys).view(*of_queries.shape[:2], -1)


def normalized(logits: Tensor, axis: int) -> Pair:
    """Softmax and LSE. Where every logit is minus infinity, the weights are zero."""
    row_max = logits.amax(axis, keepdim=True).nan_to_num_(nan=torch.nan, neginf=0)
    weights = (logits - row_max).exp_()
    row_sum = weights.sum(axis, keepdim=True)
    return weights.div_(row_sum.clamp(min=1)), (row_max + row_sum.log()).squeeze(axis)


def merged(states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    weights, lse = normalized(torch.stack([state.lse for state in states]), 0)
    return State((torch.stack([state.out for state in states]) * weights[..., None]).sum(0), lse)
