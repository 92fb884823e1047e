"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# sglang-decode 1.0.1: wrong output (check `output`) on cpu, torch 2.13.0+cpu
# It passes without shifted logits.

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cpu')
i32 = dict(dtype=torch.int32, device='cpu')
q = torch.randn(1, 1, 64, **like)
k_cache = torch.randn(2, 16, 1, 64, **like)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 1, 64, **like)
out = torch.full([1, 1, 64], torch.nan, **like)
q[..., 0], k_cache[..., 0] = -1562.5, 1024  # adds -200000 to every logit

decode_attention_fwd(
    q, k_cache.view(-1, 1, 64), v_cache.view(-1, 1, 64), out, kv_indptr=torch.tensor([0, 1], **i32),
    kv_indices=torch.tensor([16], dtype=torch.int64),
    attn_logits=torch.full([1, 1, 3, 64], torch.nan, dtype=torch.float32),
    attn_lse=torch.full([1, 1, 3], torch.nan, dtype=torch.float32),
    num_kv_splits=torch.tensor([1], **i32), max_kv_splits=3, sm_scale=0.125, k_scale=1.0,
    v_scale=1.0, page_size=16, lse_out=torch.full([1, 1], torch.nan, dtype=torch.float32),
)
got = out.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:1].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.125 * q.cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.63:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
