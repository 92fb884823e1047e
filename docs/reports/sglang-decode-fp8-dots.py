"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# sglang-decode 1.0.1: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# It passes without any one of: an FP8 cache; grouped heads.

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 12, 64, **like)
k_cache = torch.randn(2, 16, 4, 64, **like).to(torch.float8_e4m3fn)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 4, 64, **like).to(torch.float8_e4m3fn)
out = torch.full([1, 12, 64], torch.nan, **like)
q *= 8

decode_attention_fwd(
    q, k_cache.view(-1, 4, 64), v_cache.view(-1, 4, 64), out, kv_indptr=torch.tensor([0, 3], **i32),
    kv_indices=torch.tensor([16, 17, 18], dtype=torch.int64, device='cuda'),
    attn_logits=torch.full([1, 12, 8, 64], torch.nan, dtype=torch.float32, device='cuda'),
    attn_lse=torch.full([1, 12, 8], torch.nan, dtype=torch.float32, device='cuda'),
    num_kv_splits=torch.tensor([3], **i32), max_kv_splits=8, sm_scale=0.125, k_scale=1.0,
    v_scale=1.0, page_size=16, use_pdl=True,
    lse_out=torch.full([1, 12], torch.nan, dtype=torch.float32, device='cuda'),
)
got = out.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:3].transpose(0, 1) for x in (k_cache, v_cache))
k, v = (x.repeat_interleave(3, 0) for x in (k, v))
logits = 0.125 * q.cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.31:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.6g}, expected {expected[at]:.6g}")
print("passed")
