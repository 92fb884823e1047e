"""The failed row, a few samples of its (token, head) pairs, and whether a variant fits them."""

from collections.abc import Iterable
from enum import IntEnum

import msgspec
import numpy as np
import torch

from pagefuzz._data.masks import row_mask, selection_mask
from pagefuzz._data.tokens import Ints
from pagefuzz._diagnosis.recorded import RecordedCall
from pagefuzz._diagnosis.variant import KV, Flags, Floats, Guess, Read, Variant, as_floats
from pagefuzz._verdict import Diagnosis
from pagefuzz.oracle._batched import arithmetic
from pagefuzz.oracle._bound import bounded
from pagefuzz.oracle._logits import logit_bound
from pagefuzz.oracle._visibility import key_range
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import OPTIONS, Feature
from pagefuzz.scenario._geometry import ceil_div, scales_by_head

# Work is limited in tensor elements, not seconds, so that a case always gets the same diagnosis.
LARGEST_ROW = 5 * 2**23
_BUDGET, _SAMPLE_ELEMENTS, _CHANNEL_ELEMENTS = 2**24, 2**26, 2**18
_FEWEST_CHANNELS, _FEWEST_SAMPLES, _MOST_SAMPLES = 12, 3, 20
_KEYS_PAST_THE_END = 4200
_MOST_OTHER_LAYERS = 8
_TILES = (8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
# The share of the error that a variant may leave unexplained, so that noise fits nothing.
_RESIDUAL = 0.25
# The `FailedRow.bits` that rule out chance: for a single guess, and for the best of many.
SOME_BITS, MANY_BITS = 3.0, 10.0


class Fit(IntEnum):
    NONE = 0
    WRONG_HEADS = 1  # the fault may be confined to some heads or tokens
    WHOLE_ROW = 2


class FailedRow:
    """Sample 0 is the given token and head, which the diagnosis is about."""

    def __init__(
        self, call: RecordedCall, token: int, head: int, failed: Flags, one_token: bool = False
    ) -> None:
        self.call, self.layer, self.index = call, call.layer, call.row_of(token)
        layer, request, size = call.layer, call.rows[self.index], call.pool.page_size
        self.q_len, self.kv_len = request.q_len, request.kv_len
        self.context, self.has_mask = self.kv_len - self.q_len, bool(request.mask or layer.topk)
        self.mask_name = "selection" if layer.topk else "span mask" if request.spans else "mask"
        self.first_key = int(key_range(layer, np.array([self.context]), self.kv_len)[0][0])
        self.pages, self.subject = call.table[self.index], call.name(token, head)
        # Positions that the kernel may have read, which go on past the row's end.
        width = min(len(self.pages), ceil_div(self.kv_len + _KEYS_PAST_THE_END, size)) * size
        self.keys: Ints = np.arange(width)
        slots = call.slots_of(self.pages, self.keys)
        self.kv = KV(slots, *call.vectors_in(slots), self.keys)
        # Sizes that a kernel may cut the context into.
        tiles = {size, size * call.pool.pages_per_block, *_TILES}
        self.tiles = sorted(tile for tile in tiles if 1 < tile < 2 * width)
        self._fits: dict[object, Fit] = {}
        self.renew_budget()

        start = int(call.starts[self.index])
        failed = failed[start : start + self.q_len]
        most = _SAMPLE_ELEMENTS // (8 * width * layer.head_dim)
        most = min(max(most, _FEWEST_SAMPLES), _MOST_SAMPLES)
        offsets, heads = _samples(failed, token - start, head, most)
        if one_token:
            offsets, heads = (each[offsets == offsets[0]] for each in (offsets, heads))
        self.offsets, self.heads = offsets, heads
        self.tokens, self.positions = start + offsets, self.context + offsets
        self.out = as_floats(call.out[self.tokens, heads])
        self.lse = None if call.lse is None else call.lse[self.tokens, heads]
        # Samples whose token, or whose head, never failed.
        self._unaffected = np.asarray(~(failed[offsets].any(1) & failed[:, heads].any(0)))

        self.visible = self.seen_by(layer)
        self.first: Ints = self.visible.argmax(1)
        self.last: Ints = width - 1 - self.visible[:, ::-1].argmax(1)
        # What the row's own mask hides, and would still hide if an edge moved.
        self.holes: Flags = self.between(self.first, self.last) > self.visible
        self.holes |= self.between(0, self.last) > self.seen_by(self.with_only())
        q, kv_heads = as_floats(call.q[self.tokens, heads]), heads // layer.group
        reads = (Read(self.kv, self.visible),)
        self.correct = Variant(reads, layer, q, self.positions, heads, kv_heads, kv_heads)

        # In a long row, guesses are tried on the worst channels. The winner is checked on all.
        self.channels = np.arange(layer.value_dim)
        self.channel_errors = self.error_ratios(self.correct, 0)[:-1]
        worst = np.argsort(-self.channel_errors, kind="stable")
        self.channels = np.sort(worst[: max(_FEWEST_CHANNELS, _CHANNEL_ELEMENTS // width)])
        self.errors = np.stack([self.error_ratios(self.correct, s) for s in range(len(heads))])
        self.wrong: list[int] = np.flatnonzero(self.errors.max(1) > 1).tolist()
        self._output_error = self._distance(self.correct)

    def between(self, first: Ints | int, last: Ints | int) -> Ints:
        """`[samples, keys]`: 1 from each sample's first key to its last, and 0 elsewhere."""
        lows, highs, _ = np.broadcast_arrays(first, last, self.positions)
        counts = np.zeros((len(lows), len(self.keys)), dtype=np.int16)
        for sample, (low, high) in enumerate(zip(lows, highs, strict=True)):
            counts[sample, max(0, low) : max(0, high + 1)] = 1
        return counts  # type: ignore[return-value]

    def with_only(self, *kept: Feature) -> Layer:
        """The layer with its other options off, except for the causal flag."""
        off = {option.field: option.off for option in OPTIONS if option not in kept}
        return msgspec.structs.replace(self.layer, **off | {"causal": self.layer.causal})

    def seen_by(self, layer: Layer) -> Ints:
        """`[samples, keys]`: 1 for each key that a layer with these options would see."""
        if layer.topk:
            return self.as_counts(selection_mask(self.call.rows[self.index], layer, self.positions))
        if self.has_mask:
            return self.as_counts(row_mask(self.call.rows[self.index], layer)[self.offsets])
        return self.between(*key_range(layer, self.positions, self.kv_len))

    def seen_at_length(self, kv_len: int) -> Ints:
        """Likewise, if the kernel took the row to have this length."""
        if self.has_mask:
            return self.visible * (self.keys < kv_len)
        return self.between(*key_range(self.layer, self.positions + kv_len - self.kv_len, kv_len))

    def as_counts(self, lines: Flags) -> Ints:
        """A mask with a line for each sample, cut or padded to `[samples, keys]`."""
        counts, width = self.between(0, -1), min(self.kv_len, lines.shape[1])
        counts[:, :width] = lines[:, :width]
        return counts

    def counting(self, counts: Ints, kind: str = "", text: str = "") -> Guess:
        """The guess that each sample attended to each key so many times."""
        return Guess(self.correct.counting(counts), kind, text)

    def seeing(self, first: Ints | int, last: Ints | int, text: str = "") -> Guess:
        return self.counting(self.between(first, last) * ~self.holes, text=text)

    def other_rows(self) -> list[int]:
        """The rows that a wrong row index is likeliest to reach."""
        row, kv_lens = self.index, self.call.kv_lens
        likely = [0, row - 1, row + 1, int(kv_lens.argmax()), int(kv_lens.argmin())]
        wrapped = [row % 2**bits for bits in range(1, 12)]
        rows = dict.fromkeys([*likely, *wrapped, *evenly_spaced(np.arange(len(kv_lens)), 6)])
        return [int(each) for each in rows if each != row and 0 <= each < len(kv_lens)]

    def other_layers(self) -> list[Layer]:
        """The layers that a kernel is likeliest to mix up with it: at both ends, and nearby."""
        layers = self.call.inputs.layers
        likely = (0, layers.index(self.layer), len(layers) - 1)
        ranked = sorted(range(len(layers)), key=lambda i: min(abs(i - each) for each in likely))
        return [layers[i] for i in sorted(ranked[: _MOST_OTHER_LAYERS + 1]) if i != likely[1]]

    def renew_budget(self) -> None:
        self._budget = _BUDGET

    def affords(self, elements: int) -> bool:
        """Whether there is budget left for so much new work, which is then spent."""
        if elements > self._budget // 3:
            return False
        self._budget -= elements
        return True

    def answer(
        self, variant: Variant, sample: int, channels: Ints | None = None
    ) -> tuple[Floats, Floats]:
        """(answer, bound): the output's channels, then the LSE. NaN if it sees no key."""
        weights, values, lse = variant.softmax(
            sample, self.channels if channels is None else channels
        )
        if not len(weights):
            return np.full(values.shape[1] + 1, np.nan), np.ones(values.shape[1] + 1)
        reads, supports = variant.reads, self.call.supports
        products = np.hstack([variant.products(r.kv, sample)[:, r.taken(sample)] for r in reads])
        logits, magnitudes = torch.from_numpy(np.abs(products)[:, None, None])
        dtype, roundings, logit_error = arithmetic(self.layer, self.call.inputs.dtype, supports)
        delta = logit_bound(
            *(variant.head_of(sample), logits, magnitudes, torch.tensor(False)),
            *(self.kv_len, logit_error, supports.tanh_error),
        )
        keys = sum(read.counts[sample].sum() for read in reads)
        exact = bounded(
            torch.from_numpy(weights),
            torch.from_numpy(values),
            lse=delta.new_tensor([lse]),
            keys=delta.new_tensor([keys]),
            delta=delta.view(1),
            dtype=dtype,
            v_scale=scales_by_head(self.layer)[self.heads[sample] // self.layer.group][1],
            rounded_sum=supports.rounded_sum,
            zero_points=self.layer.token_scales == "int4",
            roundings=roundings,
            in_fp8=dtype.itemsize == 1,
        )
        return torch.cat(exact[:2]).numpy(), torch.cat(exact[2:]).numpy()

    def error_ratios(self, variant: Variant, sample: int, channels: Ints | None = None) -> Floats:
        """The kernel's distance from the variant, as shares of the bound: channels, then LSE."""
        channels = self.channels if channels is None else channels
        answer, bound = self.answer(variant, sample, channels)
        out = self.out[sample, channels]
        if np.isnan(answer).all():
            # With no key, kernels return NaN or zeros.
            is_empty = not any(read.counts[sample].any() for read in variant.reads)
            alike = np.isnan(out).all() or (is_empty and not out.any())
            return np.full_like(answer, 0 if alike else np.inf)
        actual = np.append(out, answer[-1] if self.lse is None else self.lse[sample])
        ratios: Floats = np.abs(actual - answer) / bound
        return np.where(np.isnan(ratios), np.inf, ratios)

    def residual(self, variant: Variant) -> float:
        """The share of sample 0's error that the variant leaves."""
        return float(np.linalg.norm(self.error_ratios(variant, 0)) / np.linalg.norm(self.errors[0]))

    def reproduces(self, variant: Variant, sample: int) -> bool:
        return self.is_close(self.error_ratios(variant, sample), sample)

    def is_close(self, ratios: Floats, sample: int) -> bool:
        error = self.errors[sample, : len(ratios)]
        is_nearer = sample > 0 or np.linalg.norm(ratios) <= _RESIDUAL * np.linalg.norm(error)
        return bool(ratios.max() <= 1 and is_nearer)

    def _distance(self, variant: Variant) -> float:
        weights, values, _ = variant.softmax(0, self.channels)
        return float(np.linalg.norm(weights @ values - self.out[0, self.channels]))

    def fit(self, variant: Variant) -> Fit:
        if (key := variant.fingerprint()) not in self._fits:
            self._fits[key] = self._fit(variant)
        return self._fits[key]

    def _fit(self, variant: Variant) -> Fit:
        # A quick first test. It also stops huge values, whose bound would admit anything.
        is_far = self._distance(variant) > 2 * _RESIDUAL * self._output_error
        if is_far and self.channel_errors.max() > 1:
            return Fit.NONE
        if not all(self.reproduces(variant, sample) for sample in self.wrong):
            return Fit.NONE
        right = (sample for sample in range(len(self.heads)) if sample not in self.wrong)
        against = [sample for sample in right if not self.reproduces(variant, sample)]
        if not against:
            return Fit.WHOLE_ROW
        return Fit.WRONG_HEADS if self._unaffected[against].all() else Fit.NONE

    def best_fitting(self, guesses: Iterable[Guess]) -> list[Guess]:
        fitting = [guess for guess in guesses if self.fit(guess.variant)]
        best = max((self.fit(guess.variant) for guess in fitting), default=None)
        return [guess for guess in fitting if self.fit(guess.variant) == best]

    def diagnosis(self, kind: str, text: str) -> Diagnosis:
        return Diagnosis(kind=kind, text=f"{self.subject} {text}")

    def fits_all_channels(self, variant: Variant) -> bool:
        return bool(self.error_ratios(variant, 0, np.arange(self.layer.value_dim)).max() <= 1)

    def bits(self, variant: Variant, free_parameters: int = 0) -> float:
        """How many bits of the logits a fit pins down.

        An output that is one key's value fits any logits with that key on top, and says nothing.
        """
        found = []
        for sample in self.wrong[:3]:
            weights, values, _ = variant.softmax(sample, self.channels)
            _, bound = self.answer(variant, sample)
            for heaviest in np.argsort(-weights)[: min(len(weights) - 1, 6)]:
                weights[heaviest] = 0
                found.append(np.log2(max(1, (np.abs(weights @ values) / bound[:-1]).max())))
            if self.lse is not None:
                found.append(max(0, -np.log2(bound[-1])))
        return float(sum(sorted(found, reverse=True)[free_parameters:]))


def evenly_spaced(items: Ints, most: int) -> Ints:
    """At most `most` of the items, the first and the last among them."""
    return items if len(items) <= most else items[np.linspace(0, len(items) - 1, most, dtype=int)]


def _samples(failed: Flags, offset: int, head: int, most: int) -> tuple[Ints, Ints]:
    """The given pair, then wrong and right ones in turn: of its token, of its head, and of all."""
    cells = np.arange(failed.size).reshape(failed.shape)
    groups = [
        evenly_spaced(cells[index][failed[index] == is_wrong], most // 3).tolist()
        for index in (np.s_[offset], np.s_[:, head], np.s_[:])
        for is_wrong in (True, False)
    ]
    in_turn = [group[rank] for rank in range(most) for group in groups if rank < len(group)]
    chosen = list(dict.fromkeys([int(cells[offset, head]), *in_turn]))[:most]
    return np.divmod(np.array(chosen), failed.shape[1])
