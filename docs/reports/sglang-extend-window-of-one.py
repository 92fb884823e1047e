"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# sglang-extend 1.0.1: wrong output (check `output`) on cpu, torch 2.13.0+cpu
# What it did: row 0, query 1, head 0 saw position 0, which the window hides; this is also the
# answer for no window.
# It passes without any one of: several queries in a row; a window.

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

torch.manual_seed(0)
like = dict(dtype=torch.float16, device='cpu')
i32 = dict(dtype=torch.int32, device='cpu')
q = torch.randn(2, 1, 64, **like)
k_cache = torch.randn(2, 16, 1, 64, **like)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 1, 64, **like)
out = torch.full([2, 1, 64], torch.nan, **like)

k_buffer = k_cache.view(-1, 1, 64)
v_buffer = v_cache.view(-1, 1, 64)
index = torch.tensor([16, 17], dtype=torch.int64)
extend_attention_fwd(
    q, k_buffer[index] * 1.0, v_buffer[index] * 1.0, out, k_buffer, v_buffer,
    qo_indptr=torch.tensor([0, 2], **i32), kv_indptr=torch.tensor([0, 0], **i32),
    kv_indices=torch.zeros([0], dtype=torch.int64), max_len_extend=2, k_scale=1.0, v_scale=1.0,
    sm_scale=0.125, lse_extend=torch.full([2, 1], torch.nan, dtype=torch.float32), page_size=16,
    is_causal=True, sliding_window_size=0, custom_mask=None, mask_indptr=None,
)
got = out.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:2].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.125 * q.cpu().double().transpose(0, 1) @ k.mT
i, j = torch.arange(0, 2)[:, None], torch.arange(2)  # positions of queries and keys
logits[:, (j > i) | (j <= i - 1)] = -torch.inf
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.0055:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
