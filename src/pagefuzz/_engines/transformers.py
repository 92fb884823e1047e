"""transformers' continuous batching, on a CPU."""

import json
from argparse import ArgumentError, ArgumentParser
from collections.abc import Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaConfig
from transformers.generation import LogitsProcessorList
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.integrations.eager_paged import eager_paged_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pagefuzz._engines.probe import Probe
from pagefuzz._engines.protocol import Activity, Batch, Facts, Setup
from pagefuzz._errors import UsageError
from pagefuzz._worker.messages import Unavailable
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div

if not hasattr(transformers.generation.continuous_batching, "cache_allocators"):
    raise Unavailable(f"it needs transformers 5.19, and this is {transformers.__version__}")

_ATTENTION = {"sdpa": sdpa_attention_forward, "paged|eager": eager_paged_attention_forward}
_MAX_CONTEXT = 640


def _options(flags: Sequence[str]) -> dict[str, Any]:
    """The fields of `ContinuousBatchingConfig` that matter on a CPU."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--attn-implementation", choices=list(_ATTENTION), default="sdpa")
    parser.add_argument("--page-size", type=int, default=ContinuousBatchingConfig.page_size)
    parser.add_argument("--max-batch-tokens", type=int, default=256)
    parser.add_argument("--max-requests-per-batch", type=int, default=256)
    parser.add_argument("--allow-block-sharing", choices=("true", "false"), default="true")
    parser.add_argument("--scheduler-type", choices=("fifo", "prefill_first"), default="fifo")
    parser.add_argument("--safety-margin", type=float)
    try:
        options, unknown = parser.parse_known_args(flags)
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    if unknown:
        known = ", ".join(f"--{name.replace('_', '-')}" for name in vars(options))
        raise UsageError(f"transformers takes no {unknown[0]}; its flags are {known}")
    if min(options.page_size, options.max_batch_tokens, options.max_requests_per_batch) < 1:
        raise UsageError("transformers takes no size or count below 1")
    return vars(options) | {"allow_block_sharing": json.loads(options.allow_block_sharing)}


class _Model(torch.nn.Module):
    """What the manager asks of a model."""

    _supports_flash_attn = False

    def __init__(self, probe: Probe, attention: str) -> None:
        super().__init__()
        self.probe, self.dtype, self.device = probe, probe.dtype, probe.device
        layers, self.hidden = probe.layers, torch.empty(0)
        windows = {layer.window for layer in layers} - {None}
        if len(windows) > 1 or len({(x.q_heads, x.kv_heads, x.head_dim) for x in layers}) > 1:
            raise UsageError("its layers must have the same heads, and at most one window")
        self.config = LlamaConfig(
            vocab_size=probe.vocabulary,
            hidden_size=layers[0].q_heads * layers[0].head_dim,
            num_hidden_layers=len(layers),
            num_attention_heads=layers[0].q_heads,
            num_key_value_heads=layers[0].kv_heads,
            head_dim=layers[0].head_dim,
            sliding_window=min(windows, default=None),  # type: ignore[type-var]
            layer_types=[_kind(layer) for layer in layers],
            attn_implementation=attention,
        )

    def _get_logits_processor(self, config: GenerationConfig) -> LogitsProcessorList:
        return LogitsProcessorList()

    def forward(self, input_ids: Tensor, position_ids: Tensor, **batch: Any) -> Any:
        attend = partial(self._attend, batch)
        self.hidden = self.probe.forward(input_ids[0], position_ids[0].long(), attend)
        return SimpleNamespace(logits=self.probe.logits(self.hidden)[None])

    def _attend(self, batch: dict[str, Any], index: int, *qkv: Tensor) -> Tensor:
        layer, mask = self.probe.layers[index], batch["attention_mask"]
        module = SimpleNamespace(layer_idx=index, num_key_value_groups=layer.group)
        own = {"attention_mask": mask[_kind(layer)] if isinstance(mask, dict) else mask}
        out: Tensor = _ATTENTION[self.config._attn_implementation](
            module, *(x.transpose(0, 1)[None] for x in qkv), scaling=layer.scale, **batch | own
        )[0]
        return out[0]


def _kind(layer: Layer) -> str:
    return "sliding_attention" if layer.window else "full_attention"


class Transformers:
    choices = (
        ("--page-size 4", "--page-size 7", "--page-size 16", "--page-size 64"),
        ("", "--max-batch-tokens 16", "--max-batch-tokens 61"),
        ("", "", "--max-requests-per-batch 3"),
        ("", "", "", "--allow-block-sharing false"),
        ("", "--scheduler-type prefill_first"),
        ("", "", "--safety-margin 0"),
        ("", "", "--attn-implementation paged|eager"),
    )
    head_dims = (32, 64)
    features = ("window",)
    workloads_per_start = 8

    @staticmethod
    def sort_flags(flags: Sequence[str]) -> tuple[list[str], list[str]]:
        _options(flags)
        return list(flags), []

    def __init__(self, setup: Setup) -> None:
        self._options, dtype = _options(setup.flags), getattr(torch, setup.dtype)
        attention, size = self._options.pop("attn_implementation"), self._options["page_size"]
        batch_tokens = self._options["max_batch_tokens"]
        self.probe = Probe(setup.layers, dtype, torch.device("cpu"), batch_tokens)
        self._model = _Model(self.probe, attention)
        self.reset(size, 0)
        kinds = list(self._processor.cache.cache_allocators)
        off: set[Activity] = {"graph replays", "accepted drafts", "rejected drafts"}
        if not self._processor.cache.use_prefix_sharing:
            off.add("prefix hits")
        if "full_attention" not in kinds:
            off.add("reused pages")
        longest = max(_MAX_CONTEXT, 4 * size)
        self.facts = Facts(
            name="transformers",
            version=transformers.__version__,
            pools=tuple(kinds.index(_kind(layer)) for layer in setup.layers),
            page_sizes=(size,) * len(kinds),
            max_context=longest,
            max_tokens=max(longest, min(4 * longest, 48 * batch_tokens), 2 * batch_tokens),
            off=frozenset(off),
            without={"prefix hits": ("--allow-block-sharing", "false")},
            # It rounds each logit to the model's dtype, once as a product and once when scaled.
            logit_error=torch.finfo(dtype).eps * (attention == "paged|eager"),
        )

    def reset(self, longest: int, spare: int) -> None:
        size, layers = self._options["page_size"], len(self.probe.layers)
        # Each kind of layer takes whole sectors, of up to a block for every layer.
        kinds = len({_kind(layer) for layer in self.probe.layers})
        blocks = ceil_div(longest, size) + spare // size + (kinds - 1) * layers
        config = ContinuousBatchingConfig(
            num_blocks=blocks, use_cuda_graph=False, max_memory_percent=0.9, **self._options
        )
        generation = GenerationConfig(do_sample=False, eos_token_id=-1)
        self._manager = ContinuousBatchingManager(self._model, generation, config)
        self._manager.warmup()
        self._processor = self._manager.batch_processor

    def add(self, sequences: range, prompt: list[int], answer: int) -> None:
        self._manager.num_return_sequences = len(sequences)
        self._manager.add_request(prompt, str(sequences[0]), answer, streaming=True)

    def abort(self, sequences: range) -> None:
        self._manager.cancel_request(str(sequences[0]))
        for child in range(len(sequences) - 1):
            self._manager.cancel_request(f"{sequences[0]}__child#{child}")

    def is_busy(self) -> bool:
        return bool(self._processor.has_pending_requests())

    def step(self) -> Iterator[tuple[int, Sequence[int]]]:
        """One turn of the manager's loop, without its thread, so that a run repeats."""
        if self._processor.prepare_next_batch():
            batch = self._batch()
            self.probe.begin(batch.names, batch.q_lens)
            self._manager._generation_step()
            self.probe.end(batch, self._model.hidden)
            self._processor.update_batch()
        while not (outputs := self._manager.output_router.output_queue).empty():
            output = outputs.get()
            yield _sequence(output.request_id), output.generated_tokens

    def _batch(self) -> Batch:
        inputs = self._processor.inputs_and_outputs
        rows = inputs.requests_in_batch
        tables: list[Tensor | None] = [None] * len(self.facts.page_sizes)
        slots = tables.copy()
        # A sliding layer's cache is a ring, which no page table describes.
        if full := self._processor.cache.cache_allocators.get("full_attention"):
            pages = [torch.tensor(full.block_table.get(x.state.request_id, [0])) for x in rows]
            tables[full.index] = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
            written = inputs.write_index_storage[full.index, : inputs.total_seqlen_q]
            stride = full.block_physical_stride
            slots[full.index] = written // stride * full.tokens_per_page + written % stride
        return Batch(
            names=[_sequence(each.state.request_id) for each in rows],
            q_lens=inputs.cumulative_seqlens_q[: len(rows) + 1].diff().tolist(),
            drafts=[0] * len(rows),
            kv_lens=torch.tensor([each.state.position_offset for each in rows]),
            tables=tables,
            slots=slots,
        )


def _sequence(request_id: str) -> int:
    first, *children = request_id.split("__child#")
    return int(first) + sum(int(child) + 1 for child in children)
