"""Every private name of SGLang that its engine adapter imports, and how 0.5.23 and 1.0 differ."""

# ruff: noqa: F401
# mypy: implicit-reexport

from contextlib import ExitStack
from functools import cache
from typing import Any

from pagefuzz.backends._interpreter import without_torchvision

with without_torchvision():
    from sglang.srt.arg_groups.overrides import _mla_backend_page_constraints as page_constraints
    from sglang.srt.configs.model_config import AttentionArch
    from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
    from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
    from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool, ReqToTokenPool
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
    from sglang.srt.model_executor.cuda_graph_buffer_registry import build_decode_registry
    from sglang.srt.model_executor.cuda_graph_config import Backend, CudaGraphConfig, PhaseConfig
    from sglang.srt.model_executor.forward_batch_info import (
        CaptureHiddenMode,
        ForwardBatch,
        ForwardMode,
    )
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner.decode_cuda_graph_runner import build_replay_fb_view
    from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
    from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import get_context, get_parallel
    from sglang.srt.speculative.eagle_info import EagleVerifyInput
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def slot_translator(runner: Any) -> Any:
    """Gives the runner what turns a batch's slots into those of each pool."""
    if hasattr(runner, "init_kv_index_translator"):  # 0.5.23
        runner.init_kv_index_translator()
        return runner.kv_index_translator
    runner.init_runner_ids()
    return runner.runner_ids


@cache
def stay_only_rank() -> ExitStack:
    """Stands in for the process groups. It is slow to enter, so it is never left."""
    stack = ExitStack()
    stack.enter_context(get_parallel().override(attn_dcp_rank=0))
    return stack
