"""Reads vLLM's layers, and its runner's batches without changing or waiting for them."""

from typing import Any

from torch import Tensor

from pagefuzz._engines.protocol import Batch, OnBatch, to_host
from pagefuzz._errors import UsageError
from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._types import CacheDType

_CACHE_DTYPES: dict[str, CacheDType | None] = {
    **dict.fromkeys(("auto", "float16", "bfloat16")),
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def cache_dtype_of(attention: Any) -> CacheDType | None:
    if attention.kv_cache_dtype not in _CACHE_DTYPES:
        raise UsageError(f"pagefuzz has no oracle for a cache of {attention.kv_cache_dtype}")
    return _CACHE_DTYPES[attention.kv_cache_dtype]


def backend_of(attention: Any) -> str | None:
    """The registered backend that runs this attention layer without the engine."""
    return f"vllm/{attention.attn_backend.get_name().lower()}"


def watch(runner: Any, on_batch: OnBatch) -> None:
    """Calls `on_batch` once the runner's buffers are ready, just before the model or its graph."""
    prepare = runner.model_state.prepare_attn

    def watched(*arguments: Any, **named: Any) -> Any:
        metadata = prepare(*arguments, **named)
        on_batch(lambda: _copied(runner, *arguments[:4]))
        return metadata

    runner.model_state.prepare_attn = watched


def _copied(runner: Any, batch: Any, mode: Any, tables: Any, slots: Tensor) -> Batch | None:
    # Dummy batches have made-up requests.
    if batch.req_ids[0] not in runner.req_states.req_id_to_index:
        return None
    rows, drafts = batch.num_reqs, batch.num_draft_tokens_per_req
    longest = int(batch.seq_lens_cpu_upper_bound.max())
    padded = batch.num_reqs_after_padding, batch.num_tokens_after_padding
    return Batch(
        names=list(batch.req_ids),
        q_lens=batch.num_scheduled_tokens.tolist(),
        drafts=[0] * rows if drafts is None else drafts.tolist(),
        # First, since they need a kernel, and a stream is slow to turn from copies to kernels.
        tables=[
            to_host(table[:rows, : ceil_div(longest, size)])
            for table, size in zip(tables, runner.block_tables.block_sizes, strict=True)
        ],
        kv_lens=to_host(batch.seq_lens[:rows]),
        slots=list(to_host(slots)),
        replayed=mode.name != "NONE",
        graph=padded if mode.name == "FULL" else None,
    )
