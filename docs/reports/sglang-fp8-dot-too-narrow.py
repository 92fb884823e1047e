"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# sglang-decode 1.0.1: an exception (check `error`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# In step 0, layer 0: CompilationError: at 200:25:
# It passes without any one of: an FP8 cache; grouped heads.

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 2, 16, **like)
k_cache = torch.randn(2, 16, 1, 16, **like).to(torch.float8_e5m2)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 1, 16, **like).to(torch.float8_e5m2)
out = torch.full([1, 2, 16], torch.nan, **like)

decode_attention_fwd(
    q, k_cache.view(-1, 1, 16), v_cache.view(-1, 1, 16), out, kv_indptr=torch.tensor([0, 1], **i32),
    kv_indices=torch.tensor([16], dtype=torch.int64, device='cuda'),
    attn_logits=torch.full([1, 2, 8, 16], torch.nan, dtype=torch.float32, device='cuda'),
    attn_lse=torch.full([1, 2, 8], torch.nan, dtype=torch.float32, device='cuda'),
    num_kv_splits=torch.tensor([1], **i32), max_kv_splits=8, sm_scale=0.25, k_scale=1.0,
    v_scale=1.0, page_size=16, use_pdl=True,
    lse_out=torch.full([1, 2], torch.nan, dtype=torch.float32, device='cuda'),
)
print("passed")
