"""Every private name of vLLM that its engine adapter imports. They are alike in 0.35 and 0.36."""

# ruff: noqa: F401
# mypy: implicit-reexport

import os
from unittest import mock

from pagefuzz.backends._interpreter import INTERPRETED

# Otherwise vLLM asks NVIDIA's server whether it may use FlashInfer's TensorRT-LLM kernels.
os.environ.setdefault("VLLM_HAS_FLASHINFER_CUBIN", "1")
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")

# Finding no GPU driver, vLLM replaces Triton by a stub, unless the GPUs were hidden on purpose.
with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm import platforms
    from vllm.config import (
        CompilationConfig,
        CUDAGraphMode,
        DeviceConfig,
        VllmConfig,
        set_current_vllm_config,
    )
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
    from vllm.platforms.interface import DeviceCapability
    from vllm.plugins import load_general_plugins
    from vllm.utils import torch_utils
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.fa_utils import is_fa_version_supported
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
    from vllm.v1.kv_cache_interface import (
        KVCacheConfig,
        KVCacheGroup,
        KVCacheTensor,
        compute_layout_strides,
    )
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer as HostBuffer
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.attn_utils import (
        bind_kv_caches,
        build_slot_mappings_by_layer,
        init_attn_backend,
    )
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture
    from vllm.v1.worker.gpu.input_batch import InputBuffers, prepare_pos_seq_lens
    from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids
    from vllm.v1.worker.gpu.model_states import default as default_state
    from vllm.v1.worker.utils import (
        KVBlockZeroer,
        allocate_kv_cache,
        customize_layer_config,
        select_common_block_size,
    )
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    if INTERPRETED:
        # As vLLM's CPU worker does: without a GPU, no memory can be pinned.
        buffer_utils.UvaBuffer, torch_utils.PIN_MEMORY = HostBuffer, False
