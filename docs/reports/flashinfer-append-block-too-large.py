"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-decode-tc 0.7.8: an exception (check `error`) on NVIDIA H100 80GB HBM3, torch
# 2.11.0+cu130
# In step 0, layer 0: RuntimeError: Check failed: (status == cudaSuccess) is false:
# AppendPagedKVCache failed with error: invalid argument
# It passes without several KV heads.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 65, 128, **like)
k_cache = torch.randn(2, 16, 65, 128, **like)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 65, 128, **like)
k_new = k_cache[[1], [0]]
v_new = v_cache[[1], [0]]

flashinfer.append_paged_kv_cache(
    k_new, v_new, batch_indices=torch.tensor([0], **i32), positions=torch.tensor([0], **i32),
    paged_kv_cache=(k_cache, v_cache), kv_indices=torch.tensor([1, 0], **i32),
    kv_indptr=torch.tensor([0, 1, 2], **i32), kv_last_page_len=torch.tensor([1, 1], **i32),
)
print("passed")
