"""The probe, in the shape of SGLang's models."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

from pagefuzz._engines.probe import Probe
from pagefuzz.scenario import Layer


class _Block(torch.nn.Module):
    def __init__(self, index: int, layer: Layer, dtype: torch.dtype) -> None:
        super().__init__()
        self.attn = RadixAttention(
            layer.q_heads,
            layer.head_dim,
            layer.scale,
            layer.kv_heads,
            index,
            logit_cap=layer.softcap or 0.0,
            # SGLang's windows leave out the query's own key.
            sliding_window_size=layer.window - 1 if layer.window else -1,
        )
        self.sinks = torch.tensor(layer.sinks, dtype=dtype) if layer.sinks else None


class _Body(torch.nn.Module):
    """A prefill graph holds this, and not the logits."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self.probe = probe
        self.layers = torch.nn.ModuleList(
            _Block(index, layer, probe.dtype) for index, layer in enumerate(probe.layers)
        )

    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Tensor:
        return self.probe.forward(input_ids, positions, partial(self._attend, forward_batch))

    def _attend(self, batch: Any, index: int, *qkv: Tensor) -> Tensor:
        block: Any = self.layers[index]
        options = {} if block.sinks is None else {"sinks": block.sinks}
        out: Tensor = block.attn(*(each.flatten(1) for each in qkv), batch, **options)
        return out


class ProbeModel(torch.nn.Module):
    # SGLang builds the model itself, from its config alone.
    wanted: ClassVar[Sequence[Layer]]
    batch_tokens: ClassVar[int]

    def __init__(self, config: Any, quant_config: object = None, prefix: str = "") -> None:
        super().__init__()
        self.config, like = config, torch.empty(0)
        self.probe = Probe(self.wanted, like.dtype, like.device, self.batch_tokens)
        self.model = _Body(self.probe)

    def get_attention_sliding_window_size(self) -> int | None:
        return next((each.window - 1 for each in self.wanted if each.window), None)

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        sampled = hidden = self.model(input_ids, positions, forward_batch)
        mode = forward_batch.forward_mode
        if mode.is_extend() and not mode.is_target_verify():
            sampled = hidden[forward_batch.extend_seq_lens.cumsum(0) - 1]
        return LogitsProcessorOutput(self.probe.logits(sampled), hidden_states=hidden)

    def load_weights(self, weights: object) -> None:
        pass


EntryClass = ProbeModel
