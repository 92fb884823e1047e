"""vLLM's engine, in this process: its scheduler, cache manager, model runner and backend."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    # It would otherwise send statistics, ask NVIDIA for kernels, and find its address outside.
    VLLM_NO_USAGE_STATS="1",
    VLLM_HAS_FLASHINFER_CUBIN="1",
    FLASHINFER_NO_DOWNLOAD="1",
    VLLM_HOST_IP="127.0.0.1",
    # Its key does not cover the probe's layers.
    VLLM_DISABLE_COMPILE_CACHE="1",
    VLLM_USE_FLASHINFER_SAMPLER="0",
)

import torch
import vllm
from msgspec.structs import replace
from torch import Tensor
from vllm import ModelRegistry, SamplingParams
from vllm.compilation.decorators import support_torch_compile
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.llm_engine import LLMEngine

from pagefuzz._engines import vllm_flags
from pagefuzz._engines.probe import Probe
from pagefuzz._engines.protocol import Activity, Batch, Facts, ReadBatch, Setup
from pagefuzz._engines.vllm_batches import backend_of, cache_dtype_of, watch
from pagefuzz._errors import UsageError
from pagefuzz._worker.messages import Unavailable
from pagefuzz.scenario import Layer
from pagefuzz.scenario._geometry import ceil_div

if current_platform.is_unspecified():
    raise Unavailable("it sees no GPU")

_USUAL_CONTEXT, _MAX_CONTEXT = 4096, 16384


def _attention(layer: Layer, config: Any, name: str) -> Any:
    named = {
        "num_kv_heads": layer.kv_heads,
        "alibi_slopes": layer.alibi and list(layer.alibi),
        "cache_config": config.cache_config,
        "prefix": name,
    }
    shape = layer.q_heads, layer.head_dim, layer.scale
    if layer.chunk:
        return ChunkedLocalAttention(*shape, layer.chunk, **named)
    if layer.sinks:
        named["sinks"] = torch.tensor(layer.sinks, dtype=config.model_config.dtype)
    return Attention(
        *shape, logits_soft_cap=layer.softcap, per_layer_sliding_window=layer.window, **named
    )


def _as_built(layer: Layer, module: Any, dtype: torch.dtype) -> Layer:
    sinks = layer.sinks and tuple(torch.tensor(layer.sinks, dtype=dtype).tolist())
    return replace(layer, cache_dtype=cache_dtype_of(module), sinks=sinks)


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": 0})
class ProbeModel(torch.nn.Module):
    # vLLM builds the model itself, from its config alone.
    wanted: ClassVar[Sequence[Layer]]

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            _attention(layer, vllm_config, f"model.layers.{index}.self_attn.attn")
            for index, layer in enumerate(self.wanted)
        )
        dtype = vllm_config.model_config.dtype
        self.probe = Probe(
            [_as_built(*each, dtype) for each in zip(self.wanted, self.layers, strict=True)],
            dtype,
            torch.empty(0).device,
            vllm_config.scheduler_config.max_num_batched_tokens,
        )

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: object = None,
        inputs_embeds: object = None,
    ) -> Tensor:
        return self.probe.forward(input_ids, positions, self._attend)

    def _attend(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out: Tensor = self.layers[index](q.flatten(1), k.flatten(1), v.flatten(1))
        return out

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.probe.logits(hidden_states)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        raise NotImplementedError("the probe has no embeddings")

    def load_weights(self, weights: object) -> set[str]:
        return set()


def _arguments(setup: Setup, folder: str) -> Any:
    """The flags, with a config in place of a checkpoint, and a cache for the largest workload."""
    arguments = vllm_flags.parsed(setup.flags)
    if (arguments.max_model_len or 0) <= 0:
        arguments.max_model_len = _USUAL_CONTEXT
    config = Probe.config(setup.layers, setup.dtype, arguments.max_model_len)
    Path(folder, "config.json").write_text(json.dumps(config))
    arguments.model, arguments.load_format, arguments.skip_tokenizer_init = folder, "dummy", True
    # Kinds of layer are padded to equal numbers, which takes up to twice the bytes.
    token_bytes = 2 * sum(4 * layer.kv_heads * layer.head_dim for layer in setup.layers)
    tokens = arguments.max_model_len + Probe.capacity(setup.layers)
    arguments.kv_cache_memory_bytes, arguments.gpu_memory_utilization = tokens * token_bytes, 0.01
    arguments.disable_log_stats = True
    return EngineArgs.from_cli_args(arguments)


class Vllm:
    choices = (
        (
            "--attention-backend FLASH_ATTN",
            "--attention-backend FLASH_ATTN --kv-cache-dtype fp8",
            "--attention-backend TRITON_ATTN",
            "--attention-backend TRITON_ATTN --kv-cache-dtype fp8",
            "--attention-backend FLASHINFER",
        ),
        ("--block-size 16", "--block-size 16", "--block-size 32", "--block-size 64"),
        (
            "",
            "--enforce-eager",
            "-cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY",
            "-cc.mode=0 -cc.cudagraph_mode=FULL",
        ),
        tuple(f"--max-num-batched-tokens {count}" for count in (128, 333, 2048, 8192)),
        ("--max-num-seqs 7", "--max-num-seqs 32", "--max-num-seqs 128"),
        ("", "", "", "--no-enable-prefix-caching"),
        ("", "", "--no-async-scheduling"),
        ("", vllm_flags.drafting(1), vllm_flags.drafting(3)),
    )
    head_dims = (128,)
    features = ("window", "chunk", "softcap", "sinks", "alibi")
    workloads_per_start = 50
    sort_flags = staticmethod(vllm_flags.sort_flags)

    def __init__(self, setup: Setup) -> None:
        ProbeModel.wanted = setup.layers
        ModelRegistry.register_model("ProbeModel", ProbeModel)
        with tempfile.TemporaryDirectory() as folder:
            arguments = _arguments(setup, folder)
            self._engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
        self._core = self._engine.engine_core.engine_core
        self._runner = self._core.model_executor.driver_worker.worker.model_runner
        self._whole_cache = self._core.scheduler.kv_cache_config
        model = self._runner.get_model()
        self.probe: Probe = model.probe
        if self.probe.dtype.itemsize != 2:
            raise UsageError(f"pagefuzz judges float16 and bfloat16, not {self.probe.dtype}")
        self.facts = self._facts(model.layers)
        self._batch: Batch | None = None
        watch(self._runner, self._begin)
        self._sample_tokens, self._runner.sample_tokens = self._runner.sample_tokens, self._end

    def _facts(self, modules: Sequence[Any]) -> Facts:
        config, groups = self._core.vllm_config, self._whole_cache.kv_cache_groups
        pools = {name: index for index, group in enumerate(groups) for name in group.layer_names}
        budget = config.scheduler_config.max_num_batched_tokens
        longest = min(config.model_config.max_model_len, _MAX_CONTEXT, self.probe.blank)
        tokens = min(self.probe.blank, max(longest, 32 * budget))
        is_on: dict[Activity, object] = {
            "prefix hits": config.cache_config.enable_prefix_caching,
            "prompt chunks": config.scheduler_config.enable_chunked_prefill and 2 * budget < tokens,
            "graph replays": config.compilation_config.cudagraph_mode.name != "NONE",
            "accepted drafts": config.speculative_config,
            "rejected drafts": config.speculative_config,
        }
        builders = [each.get_metadata_builder() for g in self._runner.attn_groups for each in g]
        query_dtypes = [getattr(each, "q_data_type_prefill", self.probe.dtype) for each in builders]
        return Facts(
            name="vllm",
            version=vllm.__version__,
            pools=tuple(pools[each.layer_name] for each in modules),
            page_sizes=tuple(self._runner.block_tables.block_sizes),
            max_context=longest,
            max_tokens=tokens,
            off=frozenset(activity for activity, on in is_on.items() if not on),
            without={
                "graph replays": ("--enforce-eager",),
                "prefix hits": ("--no-enable-prefix-caching",),
            },
            backend=backend_of(modules[0]),
            tanh_error=2**-11,  # the hardware's tanh.approx
            computes_in_fp8=any(each.query_quant is not None for each in modules)
            or any(dtype.itemsize == 1 for dtype in query_dtypes),
        )

    def _begin(self, read: ReadBatch) -> None:
        if batch := read():
            self._batch = batch._replace(names=list(map(_sequence, batch.names)))
            self.probe.begin(self._batch.names, batch.q_lens)

    def _end(self, *arguments: Any) -> Any:
        if batch := self._batch:
            self.probe.end(batch, self._runner.execute_model_state.hidden_states)
        self._batch = None
        return self._sample_tokens(*arguments)

    def reset(self, longest: int, spare: int) -> None:
        """A new scheduler, as `--num-gpu-blocks-override` would give, beside the same runner."""
        core, config = self._core, self._core.vllm_config
        reach = longest + config.num_speculative_tokens
        # The null block, and for each group one that a window may straddle.
        blocks = 1 + sum(ceil_div(reach, n) + 1 + spare // n for n in self.facts.page_sizes)
        blocks = ceil_div(100 * blocks, int(100 * (1 - config.scheduler_config.watermark)))
        blocks = min(blocks, self._whole_cache.num_blocks)
        block_size, hash_block_size = resolve_kv_cache_block_sizes(self._whole_cache, config)
        core.scheduler = type(core.scheduler)(
            vllm_config=config,
            kv_cache_config=dataclasses.replace(self._whole_cache, num_blocks=blocks),
            structured_output_manager=core.structured_output_manager,
            block_size=block_size,
            hash_block_size=hash_block_size,
        )
        # As after its start. An earlier run may have left the right keys in the right slots.
        with torch.inference_mode():
            for cache in self._runner.kv_caches:
                cache.zero_()
            for table in self._runner.block_tables.input_block_tables:
                table.zero_()
            self._runner.block_tables.get_dummy_slot_mappings(0)

    def add(self, sequences: range, prompt: list[int], answer: int) -> None:
        # It forks only when it samples.
        sampling = SamplingParams(
            n=len(sequences),
            temperature=float(len(sequences) > 1),
            max_tokens=answer,
            ignore_eos=True,
            detokenize=False,
        )
        self._engine.add_request(f"s{sequences[0]}", {"prompt_token_ids": prompt}, sampling)

    def abort(self, sequences: range) -> None:
        self._engine.abort_request([f"s{sequences[0]}"])

    def is_busy(self) -> bool:
        return bool(self._core.scheduler.has_requests() or self._core.batch_queue)

    def step(self) -> Iterator[tuple[int, Sequence[int]]]:
        for output in self._engine.step():
            for each in output.outputs:
                yield _sequence(output.request_id) + each.index, each.token_ids


def _sequence(request_id: str) -> int:
    """vLLM puts a fork's index before the id, and random letters after it."""
    match = re.match(r"(?:(\d+)_)?s(\d+)", request_id)
    assert match is not None
    return int(match[1] or 0) + int(match[2])
