"""Judges each stage of an indexer, for all the steps of a stretch at once."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pagefuzz._data.upload import upload
from pagefuzz._harness.recording import Recording
from pagefuzz.backends._indexer import FUSED
from pagefuzz.oracle._bound import error_ratio
from pagefuzz.oracle._indexer import index_logits, selection_flaws, slots_of
from pagefuzz.oracle._quantization import quantized
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div


class IndexedLayer:
    """Tensors have a row for each token of these steps. Padding has a length of 0."""

    def __init__(self, recording: Recording, steps: range, layer: Layer) -> None:
        self.recording, self.steps, self.layer = recording, steps, layer
        self.inputs, self.tokens = (inputs := recording.stage.inputs), inputs.rows.tokens(steps)
        self.timeline, self.rows = inputs.timelines[layer.pool], inputs.rows.of_token[self.tokens]
        lengths = inputs.rows.positions[self.tokens] + 1
        self.width, self.lengths = int(lengths.max()), upload(lengths[:, None], inputs.device)
        seen = [recording.observed[step].indexed for step in steps]
        self.actual = {
            stage: self._joined([each[id, stage] for each in seen], stage == "logits")
            for id, stage in seen[0]
            if id == layer.id
        }

    def _joined(self, parts: list[Tensor], are_logits: bool) -> Tensor:
        return torch.cat([pad(x, (0, (self.width - x.shape[1]) * are_logits)) for x in parts])

    def given(self, name: str) -> Tensor:
        """From memory that the backend never saw."""
        key, parts = f"{name}[{self.layer.id}]", []
        for each in self.recording.stretch.staged[: len(self.steps)]:
            frame = each.frame
            parts.append(frame.layout.view(each.ints, frame.shape, key, frame.metadata[key].shape))
        return self._joined(parts, name == "logits")

    @cached_property
    def operands(self) -> tuple[Tensor, Tensor]:
        """The queries and their weights."""
        q = self.recording.stretch.queries[self.layer.id][: len(self.rows)]
        return quantized(q, torch.float8_e4m3fn, 1.0).double(), self.given("weights").double()

    @cached_property
    def products(self) -> tuple[Tensor, Tensor]:
        """The exact logits and their bound."""
        (q, weights), device = self.operands, self.inputs.device
        live, starts, table, held = self.timeline.contexts(self.tokens)
        keys = self.inputs.vectors[self.layer.id].pair(held.ravel())[0].unflatten(0, held.shape)
        kv_lens = np.maximum.reduceat(self.inputs.rows.positions[live], starts[:-1]) + 1
        rows = upload(live - self.tokens.start, device).split(np.diff(starts).tolist())
        exact, bound = q.new_zeros(2, len(q), self.width)
        for own, pages, kv_len in zip(rows, upload(table, device), kv_lens.tolist(), strict=True):
            context = keys[pages[: ceil_div(kv_len, held.shape[1])]].flatten(0, 2)[:kv_len].double()
            exact[own, :kv_len], bound[own, :kv_len] = index_logits(
                q[own], weights[own], context, self.recording.supports.logit_error
            )
        return exact, bound

    def within_lengths(self, values: Tensor) -> Tensor:
        return values.masked_fill(torch.arange(self.width, device=values.device) >= self.lengths, 0)

    @cached_property
    def logit_ratios(self) -> Tensor:
        return self.within_lengths(error_ratio(self.actual["logits"], *self.products))

    @cached_property
    def ranked(self) -> tuple[Tensor, Tensor, Tensor | float]:
        """The top-k's lists, the logits that rank them and their bound. Given logits are exact."""
        if FUSED in self.actual:
            return self.actual[FUSED], *self.products
        return self.actual["topk"], self.given("logits"), 0.0

    @cached_property
    def flaws(self) -> dict[str, Tensor]:
        selected, logits, bound = self.ranked
        return selection_flaws(selected, self.lengths, logits, bound)

    @cached_property
    def slots(self) -> Tensor:
        size = self.timeline.pool.page_size
        tables = self.timeline.pages_at(
            self.rows.clip(0)[:, None], np.arange(ceil_div(self.width, size))
        )
        return slots_of(self.given("selected"), upload(tables, self.inputs.device), size)

    @cached_property
    def ratios(self) -> dict[str, np.ndarray]:
        """By stage, each token's error as a share of the bound. A wrong list counts as 2."""
        ratios = {}
        for stage, actual in self.actual.items():
            if stage == "logits":
                ratios[stage] = self.logit_ratios.amax(1)
            elif stage == "slots":
                ratios[stage] = 2 * (actual.sort().values != self.slots.sort().values).any(1)
            else:
                ratios["topk"] = 2 * torch.stack([*self.flaws.values()]).any(0)
        return {stage: each.cpu().numpy() * (self.rows >= 0) for stage, each in ratios.items()}

    def wrong_tokens(self, stage: str) -> Iterator[int]:
        """The worst of each step that is wrong."""
        starts = (
            self.inputs.rows.first_token[self.steps.start : self.steps.stop] - self.tokens.start
        )
        parts = np.split(self.ratios[stage], starts[1:]) if stage in self.ratios else []
        yield from (
            int(at + x.argmax()) for at, x in zip(starts, parts, strict=False) if x.max() > 1
        )

    def live_bytes(self) -> Iterator[bytes]:
        """Of the answers, whatever the order of a list."""
        for stage, actual in self.actual.items():
            own = self.within_lengths(actual) if stage == "logits" else actual.sort().values
            yield own.cpu().numpy()[self.rows >= 0].tobytes()
