"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# sglang-extend 1.0.1: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# It passes without an FP8 cache.

import torch
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 1, 64, **like)
k_cache = torch.randn(2, 16, 1, 64, **like).to(torch.float8_e4m3fn)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 1, 64, **like).to(torch.float8_e4m3fn)
out = torch.full([1, 1, 64], torch.nan, **like)
q *= 8

k_buffer = k_cache.view(-1, 1, 64)
v_buffer = v_cache.view(-1, 1, 64)
index = torch.tensor([17], dtype=torch.int64, device='cuda')
extend_attention_fwd(
    q, k_buffer[index].to(torch.float16) * 1.0, v_buffer[index].to(torch.float16) * 1.0, out,
    k_buffer, v_buffer, qo_indptr=torch.tensor([0, 1], **i32),
    kv_indptr=torch.tensor([0, 1], **i32),
    kv_indices=torch.tensor([16], dtype=torch.int64, device='cuda'), max_len_extend=1, k_scale=1.0,
    v_scale=1.0, sm_scale=0.125,
    lse_extend=torch.full([1, 1], torch.nan, dtype=torch.float32, device='cuda'), page_size=16,
    is_causal=True, custom_mask=None, mask_indptr=None,
)
got = out.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:2].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.125 * q.cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.0052:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.6g}, expected {expected[at]:.6g}")
print("passed")
