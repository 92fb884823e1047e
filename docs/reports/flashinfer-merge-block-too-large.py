"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-cascade 0.7.8: an exception (check `error`) on NVIDIA H100 80GB HBM3, torch
# 2.11.0+cu130
# In step 0, layer 0: RuntimeError: Check failed: (status == cudaSuccess) is false:
# MergeStateInPlace kernel launch failed: invalid argument
# It passes without any one of: several KV heads; grouped heads.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
q = torch.randn(1, 70, 128, **like)
k_cache = torch.randn(2, 16, 7, 128, **like)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 7, 128, **like)

wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
    num_levels=2, float_workspace_buffer=torch.zeros([536870912], dtype=torch.uint8, device='cuda'),
)
wrapper.plan(
    qo_indptr_arr=[torch.tensor([0, 1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)],
    paged_kv_indptr_arr=[torch.tensor([0, 0], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)],
    paged_kv_indices_arr=[torch.zeros([0], dtype=torch.int32), torch.tensor([1], dtype=torch.int32)],
    paged_kv_last_page_len=[torch.tensor([0], dtype=torch.int32), torch.tensor([1], dtype=torch.int32)],
    num_qo_heads=70, num_kv_heads=7, head_dim=128, page_size=16, causal=True,
    sm_scale=0.08838834764831845, q_data_type=torch.bfloat16,
)
wrapper.run(q, (k_cache, v_cache))
print("passed")
