"""The recorder as a plug-in of SGLang, which loads this file whenever pagefuzz is installed."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

from pagefuzz._engines import sglang_batches
from pagefuzz._engines.protocol import OnBatch
from pagefuzz._engines.recording import Kind, Recording, Source
from pagefuzz._errors import UsageError
from pagefuzz.scenario import Layer
from pagefuzz.scenario._features import BY_FIELD


def register() -> None:
    if os.environ.get("PAGEFUZZ_RECORD"):
        loop = "sglang.srt.managers.scheduler.Scheduler.run_event_loop"
        HookRegistry.register(loop, _recorded, HookType.AROUND)


def _recorded(run: Callable[[Any], None], scheduler: Any) -> None:
    recording = Recording("sglang", partial(_attach, scheduler))
    with recording.saving_on_error():
        run(scheduler)
    recording.finish()


def _attach(scheduler: Any, on_batch: OnBatch) -> Source | None:
    runner, parallel = scheduler.tp_worker.model_runner, get_parallel()
    # Every tensor-parallel rank has the same batches.
    if parallel.attn_tp_rank:
        return None
    unread = {
        "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
        "unified memory": runner.runner_ids.is_translating,
        "MLA": runner.use_mla_backend,
        "chunked attention": runner.attention_chunk_size,
        "cross attention": runner.model_config.is_encoder_decoder,
    }
    if lacking := [name for name, is_on in unread.items() if is_on]:
        raise UsageError(f"pagefuzz cannot read SGLang's batches with {lacking[0]}")
    dtype, kinds = str(runner.dtype).removeprefix("torch."), dict[Layer, Kind]()
    backend = sglang_batches.backend_of(runner)
    for owner, module in sglang_batches.attention_modules(runner):
        layer, pool = _layer_of(runner, owner, module), sglang_batches.pool_of(runner, module)
        kinds.setdefault(layer, Kind(layer, dtype, pool, runner.page_size, backend))
    sglang_batches.watch(runner, on_batch)
    return Source(list(kinds.values()), runner.req_to_token_pool.req_to_token.device)


def _layer_of(runner: Any, owner: Any, module: Any) -> Layer:
    layer = Layer(
        id=0,
        q_heads=module.tp_q_head_num,
        kv_heads=module.tp_k_head_num,
        head_dim=module.qk_head_dim,
        v_head_dim=None if module.v_head_dim == module.qk_head_dim else module.v_head_dim,
        scale=module.scaling,
        window=module.sliding_window_size + 1 if module.sliding_window_size > 0 else None,
        softcap=module.logit_cap or None,
        cache_dtype=sglang_batches.cache_dtype_of(runner),
    )
    # The real ones are weights.
    has_sinks = getattr(owner, "sinks", None) is not None
    return replace(layer, sinks=BY_FIELD["sinks"].usual(layer.q_heads)) if has_sinks else layer
