"""A reading is one guess at what the kernel computed, exact enough to be computed again."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.call import Floats, as_floats

_CHUNK = 4096


class Block:
    """Keys and values, `[slots, kv_heads, dim]`, with their products kept for the next reading.

    `positions` are those that they were taken for. Keys that have none get no ALiBi bias.
    """

    def __init__(self, slots: Ints, k: Tensor, v: Tensor, positions: Ints | None = None) -> None:
        self.slots, self.k, self.v, self.positions = slots, k, v, positions
        self._dots: dict[tuple[bytes, int], tuple[Floats, Floats]] = {}
        self._values: dict[tuple[bytes, int], Floats] = {}

    def take(self, indices: list[int]) -> "Block":
        return Block(self.slots[indices], self.k[indices], self.v[indices])

    def dots(self, q: Floats, head: int) -> tuple[Floats, Floats]:
        """(q·k, |q|·|k|) for every key."""
        key = (q.tobytes(), head)
        if key not in self._dots:
            query = torch.tensor(q)
            chunks = (chunk.double() for chunk in self.k[:, head].split(_CHUNK))
            pairs = [(chunk @ query, chunk.abs() @ query.abs()) for chunk in chunks]
            dots, sizes = (torch.cat(half).numpy() for half in zip(*pairs, strict=True))
            self._dots[key] = dots, sizes
        return self._dots[key]

    def values(self, head: int, channels: Ints) -> Floats:
        key = (channels.tobytes(), head)
        if key not in self._values:
            v = self.v[:, head]
            is_all = len(channels) == v.shape[1]
            self._values[key] = as_floats(v if is_all else v[:, torch.from_numpy(channels)])
        return self._values[key]


def _nonzero(counts: Ints) -> Ints | slice:
    """A slice where it can be, which spares a long row a copy of its values."""
    indices = np.flatnonzero(counts)
    is_run = len(indices) and indices[-1] - indices[0] == len(indices) - 1
    return slice(indices[0], indices[-1] + 1) if is_run else indices


class Part(NamedTuple):
    block: Block
    counts: Ints  # [probes, slots]: how often each probe took each key
    logit: float | None = None  # a constant that stands in for every logit


@dataclass(frozen=True)
class Reading:
    """Arrays have one entry a probe. The first part is always the row's own table."""

    parts: tuple[Part, ...]
    q: Floats
    k_heads: Ints
    v_heads: Ints
    scale: float
    softcap: float | None
    sinks: Floats
    slopes: Floats
    origins: Ints  # the positions from which ALiBi measures
    gain: float = 1.0  # multiplies every value

    def counting(self, counts: Ints, *extra: Part) -> "Reading":
        return replace(self, parts=(Part(self.parts[0].block, counts), *extra))

    def fingerprint(self) -> object:
        """Equal for readings that are the same, as most guesses at a short row are."""
        parts = [(block, hash(counts.tobytes()), logit) for block, counts, logit in self.parts]
        arrays = (self.q, self.k_heads, self.v_heads, self.sinks, self.slopes, self.origins)
        return (*parts, *(each.tobytes() for each in arrays), self.scale, self.softcap, self.gain)

    def shares_logits_with(self, other: "Reading") -> bool:
        """Whether it was made from `other` by `counting` alone."""
        names = (field.name for field in fields(self) if field.name != "parts")
        return all(getattr(self, name) is getattr(other, name) for name in names)

    def logits(self, block: Block, probe: int) -> Floats:
        logits = block.dots(self.q[probe], int(self.k_heads[probe]))[0] * self.scale
        if self.softcap:
            logits = self.softcap * np.tanh(logits / self.softcap)
        if self.slopes[probe] and block.positions is not None:
            logits = logits - self.slopes[probe] * np.abs(block.positions - self.origins[probe])
        return logits

    def terms(self, probe: int, channels: Ints) -> tuple[Floats, Floats, Floats, Floats]:
        """(logits, counts, |scale|·|q|·|k|, values) of the keys that one probe took."""
        terms = []
        for block, counts, constant in self.parts:
            taken = _nonzero(counts[probe])
            logits = self.logits(block, probe)[taken]
            sizes = block.dots(self.q[probe], int(self.k_heads[probe]))[1][taken]
            values = block.values(int(self.v_heads[probe]), channels)[taken]
            terms.append(
                (
                    logits if constant is None else np.full_like(logits, constant),
                    counts[probe, taken].astype(np.float64),
                    sizes * abs(self.scale),
                    values if self.gain == 1 else values * self.gain,
                )
            )
        if len(terms) == 1:
            return terms[0]
        logits, times, sizes, values = map(np.concatenate, zip(*terms, strict=True))
        return logits, times, sizes, values


class Guess(NamedTuple):
    """A reading, and the words for it: `text` follows the name of the wrong head."""

    reading: Reading
    kind: str = ""
    text: str = ""
    bits: float = 0.0  # of `Evidence.bits`, below which a fit may be an accident
