"""A variant of attention that a faulty kernel may have computed, by the oracle's own rules."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagefuzz._data.tokens import Ints
from pagefuzz.oracle._call import head_group
from pagefuzz.oracle._logits import log_sum_exp, modify_logits
from pagefuzz.scenario import Layer

Floats: TypeAlias = NDArray[np.float64]
Flags: TypeAlias = NDArray[np.bool_]

_KEYS_AT_ONCE = 4096


def as_floats(tensor: Tensor) -> Floats:
    return tensor.cpu().double().numpy()


def rounded(numbers: Floats, dtype: torch.dtype | None) -> Floats:
    return as_floats(torch.from_numpy(numbers).to(dtype)) if dtype else numbers


class KV:
    """Keys and values, `[slots, kv_heads, dim]`, and the positions that they were read for."""

    def __init__(self, slots: Ints, k: Tensor, v: Tensor, positions: Ints | None = None) -> None:
        self.slots, self.k, self.v, self.positions = slots, k, v, positions
        # Cached, since most variants use the same queries and heads.
        self._dots: dict[tuple[bytes, int], Floats] = {}
        self._values: dict[tuple[bytes, int], Floats] = {}

    def take(self, indices: list[int]) -> "KV":
        return KV(self.slots[indices], self.k[indices], self.v[indices])

    def dots(self, q: Floats, head: int) -> Floats:
        """`[2, keys]`: q·k and |q|·|k|."""
        if (key := (q.tobytes(), head)) not in self._dots:
            parts = map(as_floats, self.k[:, head].split(_KEYS_AT_ONCE))
            self._dots[key] = np.hstack([[k @ q, np.abs(k) @ np.abs(q)] for k in parts])
        return self._dots[key]

    def values(self, head: int, channels: Ints) -> Floats:
        if (key := (channels.tobytes(), head)) not in self._values:
            self._values[key] = as_floats(self.v[:, head, torch.from_numpy(channels)])
        return self._values[key]


class Read(NamedTuple):
    kv: KV
    counts: Ints  # [samples, slots]: how often each key was attended to
    logit: float | None = None  # a constant in place of every logit

    def taken(self, sample: int) -> Ints | slice:
        """A slice where it can be, which spares a long row a copy of its values."""
        indices = np.flatnonzero(self.counts[sample])
        is_run = len(indices) and indices[-1] - indices[0] == len(indices) - 1
        return slice(indices[0], indices[-1] + 1) if is_run else indices


class Softmax(NamedTuple):
    """One sample's weights, and the values that they multiply."""

    weights: Floats
    values: Floats
    lse: float


@dataclass(frozen=True)
class Variant:
    """Arrays have an entry for each sample. The first read is always of the row's own table."""

    reads: tuple[Read, ...]
    layer: Layer  # for its scale and the options that act on logits
    q: Floats
    positions: Ints
    heads: Ints
    k_heads: Ints
    v_heads: Ints
    v_scale: float = 1.0
    # What q·k is rounded to, before and after the scale.
    roundings: tuple[torch.dtype | None, torch.dtype | None] = (None, None)

    def counting(self, counts: Ints, *others: Read) -> "Variant":
        return replace(self, reads=(Read(self.reads[0].kv, counts), *others))

    def holding(self, k: Tensor, v: Tensor) -> "Variant":
        """As if the row's own slots held these vectors."""
        own, counts, _ = self.reads[0]
        return replace(self, reads=(Read(KV(own.slots, k, v, own.positions), counts),))

    def with_layer(self, **fields: Any) -> "Variant":
        return replace(self, layer=msgspec.structs.replace(self.layer, **fields))

    def fingerprint(self) -> object:
        """Equal for variants that are the same, as most guesses at a short row are."""
        reads = [(kv, hash(counts.tobytes()), logit) for kv, counts, logit in self.reads]
        arrays = (self.q, self.positions, self.k_heads, self.v_heads)
        return (
            *reads,
            *(each.tobytes() for each in arrays),
            self.layer,
            self.v_scale,
            self.roundings,
        )

    def head_of(self, sample: int) -> Layer:
        return head_group(self.layer, slice(self.heads[sample], self.heads[sample] + 1))

    def products(self, kv: KV, sample: int) -> Floats:
        """`[2, keys]`: scale·q·k and scale·|q|·|k|."""
        dots, (before, after) = kv.dots(self.q[sample], int(self.k_heads[sample])), self.roundings
        return rounded(rounded(dots, before) * self.layer.scale, after)

    def logits(self, kv: KV, sample: int) -> Floats:
        """Keys that have no position are taken to be at the query's."""
        q = self.positions[sample, None]
        k = q if kv.positions is None else kv.positions
        tensors = map(torch.from_numpy, (self.products(kv, sample)[None, :1], q, k))
        return modify_logits(self.head_of(sample), *tensors).numpy().ravel()

    def softmax(self, sample: int, channels: Ints) -> Softmax:
        parts = []
        for read in self.reads:
            taken = read.taken(sample)
            own = self.logits(read.kv, sample)[taken] if read.logit is None else read.logit
            repeats = np.log(read.counts[sample, taken], dtype=np.float64)
            parts.append((own + repeats, read.kv.values(self.v_heads[sample], channels)[taken]))
        logits, values = map(np.concatenate, zip(*parts, strict=True)) if parts[1:] else parts[0]
        lse = log_sum_exp(self.head_of(sample), torch.from_numpy(logits[None, None])).item()
        values = values if self.v_scale == 1 else values * self.v_scale
        return Softmax(np.exp(logits - lse), values, lse)


class Guess(NamedTuple):
    """A variant, and its sentence. With none it is never reported, but can rule others out."""

    variant: Variant
    kind: str = ""
    text: str = ""
    min_bits: float = 0.0  # of `FailedRow.bits`, below which its fit may be chance
    guesser: Any = None
