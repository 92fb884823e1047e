"""What the recorder needs of vLLM's model runner."""

from typing import Any

from msgspec.structs import replace

from pagefuzz._engines.protocol import OnBatch
from pagefuzz._engines.recording import Kind, Source
from pagefuzz._engines.vllm_batches import backend_of, cache_dtype_of, watch
from pagefuzz._errors import UsageError
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD


def attach(worker: Any, on_batch: OnBatch) -> Source | None:
    # Every tensor-parallel rank has the same batches.
    if worker.rank:
        return None
    runner, parallel = worker.model_runner, worker.vllm_config.parallel_config
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise UsageError("with context parallelism, no one rank has a request's pages")
    modules = runner.vllm_config.compilation_config.static_forward_context
    dtype, kinds = str(runner.dtype).removeprefix("torch."), dict[Layer, Kind]()
    for pool, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for module in map(modules.get, group.layer_names):
            if hasattr(module, "attn_backend") and not module.attn_backend.is_mla():
                layer, size = _layer_of(module), runner.block_tables.block_sizes[pool]
                kinds.setdefault(layer, Kind(layer, dtype, pool, size, backend_of(module)))
    watch(runner, on_batch)
    return Source(list(kinds.values()), runner.device)


def _layer_of(module: Any) -> Layer:
    slopes, heads = getattr(module.impl, "alibi_slopes", None), module.num_heads
    layer = Layer(
        id=0,
        q_heads=heads,
        kv_heads=module.num_kv_heads,
        head_dim=module.head_size,
        v_head_dim=None if module.head_size_v == module.head_size else module.head_size_v,
        scale=module.impl.scale,
        window=module.sliding_window,
        chunk=getattr(module, "attention_chunk_size", None),
        softcap=getattr(module.impl, "logits_soft_cap", None) or None,
        alibi=None if slopes is None else tuple(slopes.tolist()),
        cache_dtype=cache_dtype_of(module),
    )
    # The real ones are weights.
    return replace(layer, sinks=BY_FIELD["sinks"].usual(heads)) if module.has_sink else layer
