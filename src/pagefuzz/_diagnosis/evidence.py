"""A sample of one row's heads and tokens, and the test that a reading must pass on them."""

from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum
from functools import cached_property

import msgspec
import numpy as np
import torch
from torch import Tensor

from pagefuzz._data.masks import row_mask
from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.call import Call, Flags, Floats, as_floats, evenly
from pagefuzz._diagnosis.reading import Block, Guess, Part, Reading
from pagefuzz.oracle._bound import bias_rounding, bounded, logit_rounding
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import cache_scales

# Costs are counted in tensor elements, so the same case always gets the same answer.
LARGEST_ROW = 5 * 2**23
_BUDGET = 2**24
_PROBE_ELEMENTS = 2**26
_SCREEN_ELEMENTS = 2**18
_FEWEST_CHANNELS = 12
_LONG_ROW = 1024
_PROBES = (3, 20)
_KEYS_PAST_THE_END = 4200
# A reading must leave no more than this share of the error, so that noise explains nothing.
_LEFT_OVER = 0.25
_WEIGHED_PROBES, _WEIGHED_KEYS = 3, 6
# Bits that make a fit no accident: for a guess that stands alone, and for the best of many.
SOME_BITS, MANY_BITS = 3.0, 10.0


class Fit(IntEnum):
    NONE = 0
    WRONG_HEADS = 1  # some heads or tokens that are right contradict it
    WHOLE_ROW = 2


class Evidence:
    """A probe is a (token, head) of the row. Probe 0 is the one that a sentence names."""

    def __init__(
        self, call: Call, token: int, head: int, failed: Flags, one_token: bool = False
    ) -> None:
        layer = call.layer
        self.call, self.layer, self.row = call, layer, call.row_of(token)
        self.q_len, self.kv_len = int(call.q_lens[self.row]), int(call.kv_lens[self.row])
        self.pages, self.subject = call.table[self.row], call.name(token, head)
        span = min(len(self.pages) * call.pool.page_size, self.kv_len + _KEYS_PAST_THE_END)
        self.span: Ints = np.arange(span)
        slots = call.slots_of(self.pages, self.span)
        self.own = Block(slots, *call.vectors_in(slots), self.span)
        self.renew_budget()

        start = int(call.starts[self.row])
        failed = failed[start : start + self.q_len]
        most = int(np.clip(_PROBE_ELEMENTS // (8 * span * layer.head_dim), *_PROBES))
        offsets, self.heads = _sample(failed, token - start, head, most)
        if one_token:
            offsets, self.heads = (each[offsets == offsets[0]] for each in (offsets, self.heads))
        self.tokens = start + offsets
        self.positions = self.kv_len - self.q_len + offsets
        self.out = as_floats(call.out[self.tokens, self.heads])
        self.lse = None if call.lse is None else call.lse[self.tokens, self.heads]

        self._request = call.scenario.steps[call.step].rows[self.row]
        self.has_mask = self._request.mask is not None
        self.visible = self.seen_by(layer)
        self.first: Ints = self.visible.argmax(1)
        self.last: Ints = span - 1 - self.visible[:, ::-1].argmax(1)
        # What a row's own mask hides, and so would stay hidden if an edge moved.
        self.holes: Flags = self.between(self.first, self.last) > self.visible
        if self.has_mask:
            unwindowed = self.seen_by(msgspec.structs.replace(layer, window=None))
            self.holes |= self.between(0, self.last) > unwindowed
        sinks = np.array(layer.sinks or [-np.inf] * layer.q_heads)
        self.truth = Reading(
            parts=(Part(self.own, self.visible),),
            q=as_floats(call.q[self.tokens, self.heads]),
            k_heads=self.heads // layer.group,
            v_heads=self.heads // layer.group,
            scale=layer.scale,
            softcap=layer.softcap,
            sinks=sinks[self.heads],
            slopes=np.array(layer.alibi or [0.0] * layer.q_heads)[self.heads],
            origins=self.positions,
        )
        # Long rows are screened on their worst channels. The reading that wins is checked on all.
        self.all_channels = self.channels = np.arange(layer.value_dim)
        self.channel_errors = self.misfit(self.truth, 0)[:-1]
        worst = np.argsort(-self.channel_errors, kind="stable")
        self.channels = np.sort(worst[: max(_FEWEST_CHANNELS, _SCREEN_ELEMENTS // span)])
        self.errors = np.stack([self.misfit(self.truth, p) for p in range(len(offsets))])
        self._exact = self.answer(self.truth, 0)[0]
        self.wrong: list[int] = np.flatnonzero(self.errors.max(1) > 1).tolist()
        self.right = [probe for probe in range(len(offsets)) if probe not in self.wrong]
        self._spared: Flags = np.asarray(~(failed[offsets].any(1) & failed[:, self.heads].any(0)))

    @staticmethod
    def edges(positions: Ints, kv_len: int, window: int | None, causal: bool) -> tuple[Ints, Ints]:
        """The first and the last key that each query sees."""
        first = np.maximum(0, positions + 1 - window) if window else 0 * positions
        return first, positions if causal else 0 * positions + kv_len - 1

    def between(self, first: Ints | int, last: Ints | int) -> Ints:
        lows, highs, _ = np.broadcast_arrays(first, last, self.positions)
        counts = np.zeros((len(lows), len(self.span)), dtype=np.int16)
        for probe, (low, high) in enumerate(zip(lows, highs, strict=True)):
            counts[probe, max(0, low) : max(0, high + 1)] = 1
        return counts  # type: ignore[return-value]

    def seen_by(self, layer: Layer) -> Ints:
        """What each probe must see under this layer's window and causal flag."""
        if not self.has_mask:
            edges = self.edges(self.positions, self.kv_len, layer.window, layer.causal)
            return self.between(*edges)
        return self.as_counts(row_mask(self._request, layer)[self.positions - self.kv_len])

    def as_counts(self, lines: Flags) -> Ints:
        """Lines of a mask, one a probe, as far as the row's end."""
        counts, width = self.between(0, -1), min(self.kv_len, lines.shape[1])
        counts[:, :width] = lines[:, :width]
        return counts

    def holding(self, k: Tensor, v: Tensor) -> Reading:
        """As if the row's own slots held these vectors."""
        block = Block(self.own.slots, k, v, self.span)
        return replace(self.truth, parts=(Part(block, self.visible),))

    def renew_budget(self) -> None:
        self._budget = _BUDGET

    def affords(self, elements: int) -> bool:
        """Whether there is budget left for so much new work, which is then spent."""
        if elements > self._budget // 3:
            return False
        self._budget -= elements
        return True

    def fetch(self, slots: Ints, positions: Ints) -> Block | None:
        if not self.affords(len(slots) * self.call.slot_elements):
            return None
        return Block(slots, *self.call.vectors_in(slots), positions)

    def answer(
        self, reading: Reading, probe: int, channels: Ints | None = None
    ) -> tuple[Floats, Floats]:
        """(answer, bound): the output's channels, then the LSE."""
        channels = self.channels if channels is None else channels
        logits, counts, sizes, values = reading.terms(probe, channels)
        if not len(logits):
            return np.full(len(channels) + 1, np.nan), np.ones(len(channels) + 1)
        supports = self.call.recording.supports
        delta = logit_rounding(self.layer.head_dim, torch.tensor([sizes.max()]))
        delta += float(supports.logit_error * sizes.max())
        if reading.softcap:
            delta += float(supports.tanh_error * min(np.abs(logits).max(), reading.softcap))
        if slope := reading.slopes[probe]:
            delta += bias_rounding(torch.tensor(abs(slope) * self.kv_len))
        peak = np.maximum(logits.max(), reading.sinks[probe])
        weights = counts * np.exp(logits - peak)
        total = weights.sum() + np.exp(reading.sinks[probe] - peak)
        arrays = (weights / total, values, np.array([peak + np.log(total)]), counts.sum()[None])
        weights_, values_, lse, keys = map(torch.from_numpy, arrays)
        dtype, v_scale = self.call.inputs.dtype, cache_scales(self.layer)[1]
        exact = bounded(weights_, values_, lse, keys, delta, dtype, v_scale)
        return torch.cat(exact[:2]).numpy(), torch.cat(exact[2:]).numpy()

    def misfit(self, reading: Reading, probe: int, channels: Ints | None = None) -> Floats:
        """The kernel's distance from the reading, as shares of the bound: channels, then LSE."""
        channels = self.channels if channels is None else channels
        answer, bound = self.answer(reading, probe, channels)
        out = self.out[probe, channels]
        if np.isnan(answer).all():
            # With no key, kernels return NaN or zeros.
            is_empty = not any(part.counts[probe].any() for part in reading.parts)
            alike = np.isnan(out).all() or (is_empty and not out.any())
            return np.full_like(answer, 0 if alike else np.inf)
        actual = np.append(out, answer[-1] if self.lse is None else self.lse[probe])
        ratios: Floats = np.abs(actual - answer) / bound
        return np.where(np.isnan(ratios), np.inf, ratios)

    def reproduces(self, reading: Reading, probe: int) -> bool:
        return self.is_close(self.misfit(reading, probe), probe)

    def is_close(self, misfit: Floats, probe: int) -> bool:
        error = self.errors[probe, : len(misfit)]
        gains = probe > 0 or np.linalg.norm(misfit) <= _LEFT_OVER * np.linalg.norm(error)
        return bool(misfit.max() <= 1 and gains)

    def _weighted_values(self, block: Block) -> Floats:
        """Probe 0's w·v, then w, for every key."""
        logits = self.truth.logits(block, 0) - self._exact[-1]
        values = block.values(int(self.truth.v_heads[0]), self.channels)
        weights = np.nan_to_num(np.exp(logits.clip(-300, 300)))[:, None]
        return np.hstack([weights * np.nan_to_num(values), weights])

    @cached_property
    def _own_weighted_values(self) -> Floats:
        return self._weighted_values(self.own)

    def _is_no_nearer(self, reading: Reading) -> bool:
        """Spares a long row the full test of other keys that leave most of the error in place."""
        if len(self.span) < _LONG_ROW or self.errors[0, :-1].max() <= 1:
            return False
        if not reading.shares_logits_with(self.truth):
            return False
        sums = np.zeros(len(self.channels) + 1)
        for block, counts, logit in reading.parts:
            if logit is not None:
                return False
            terms = self._own_weighted_values if block is self.own else self._weighted_values(block)
            sums += counts[0].astype(np.float64) @ terms
        out = sums[:-1] / (sums[-1] + np.exp(self.truth.sinks[0] - self._exact[-1]))
        actual = self.out[0, self.channels]
        distance, error = (np.linalg.norm(actual - each) for each in (out, self._exact[:-1]))
        return bool(sums[-1] > 1e-100 and distance > 2 * _LEFT_OVER * error)

    def fit(self, reading: Reading) -> Fit:
        if self._is_no_nearer(reading) or not all(
            self.reproduces(reading, probe) for probe in self.wrong
        ):
            return Fit.NONE
        against = [probe for probe in self.right if not self.reproduces(reading, probe)]
        if not against:
            return Fit.WHOLE_ROW
        return Fit.WRONG_HEADS if self._spared[against].all() else Fit.NONE

    def fitting(self, guesses: Iterable[Guess]) -> list[tuple[Fit, Guess]]:
        known: dict[object, Fit] = {}
        found = []
        for guess in guesses:
            key = guess.reading.fingerprint()
            if key not in known:
                known[key] = self.fit(guess.reading)
            if known[key]:
                found.append((known[key], guess))
        return found

    def confirms(self, reading: Reading) -> bool:
        if self.misfit(reading, 0, self.all_channels).max() > 1:
            return False
        # A reading of huge values has a bound so wide that it fits anything, however far off.
        answers = (self.answer(reading, 0)[0], self._exact)
        left, error = (np.linalg.norm(self.out[0, self.channels] - each[:-1]) for each in answers)
        return not (self.channel_errors.max() > 1 and left > 2 * _LEFT_OVER * error)

    def bits(self, reading: Reading, fitted: int = 0) -> float:
        """How much a fit says about the logits, after so many numbers were chosen to make it fit.

        An output that is one key's value fits any logits with that key on top, and says nothing.
        """
        found = []
        for probe in self.wrong[:_WEIGHED_PROBES]:
            logits, counts, _, values = reading.terms(probe, self.channels)
            answer, bound = self.answer(reading, probe)
            weights = counts * np.exp(logits - answer[-1])
            for heaviest in np.argsort(-weights)[: min(len(weights) - 1, _WEIGHED_KEYS)]:
                weights[heaviest] = 0
                found.append(np.log2(max(1, (np.abs(weights @ values) / bound[:-1]).max())))
            if self.lse is not None:
                found.append(max(0, -np.log2(bound[-1])))
        return float(sum(sorted(found, reverse=True)[fitted:]))


def _sample(failed: Flags, offset: int, head: int, most: int) -> tuple[Ints, Ints]:
    """The named probe, then in turn wrong and right ones, near it and all over the row."""
    cells = np.arange(failed.size).reshape(failed.shape)
    groups = [
        evenly(among[failed[index] == wrong], most // 3).tolist()
        for index in (np.s_[offset], np.s_[:, head], np.s_[:])
        for among in [cells[index]]
        for wrong in (True, False)
    ]
    in_turn = [group[rank] for rank in range(most) for group in groups if rank < len(group)]
    chosen = list(dict.fromkeys([int(cells[offset, head]), *in_turn]))[:most]
    return np.divmod(np.array(chosen), failed.shape[1])
