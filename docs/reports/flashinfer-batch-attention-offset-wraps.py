"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-batch-attention 0.7.8: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch
# 2.11.0+cu130
# What it did: row 0, head 0 read memory that it does not own, in place of position 0; this is the
# answer for page ids cut to 16 bits.
# It passes without a strided cache.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(1, 1, 128, **like)
k_cache, v_cache = torch.randn(1048578, 2, 16, 1, 128, **like).unbind(1)
out = torch.full([1, 1, 128], torch.nan, **like)

wrapper = flashinfer.BatchAttention()
wrapper.plan(
    qo_indptr=torch.tensor([0, 1], dtype=torch.int32),
    kv_indptr=torch.tensor([0, 1], dtype=torch.int32), kv_indices=torch.tensor([1048576], **i32),
    kv_len_arr=torch.tensor([1], dtype=torch.int32), num_qo_heads=1, num_kv_heads=1,
    head_dim_qk=128, head_dim_vo=128, page_size=16, causal=True, sm_scale=0.08838834764831845,
)
result, _ = wrapper.run(q, (k_cache, v_cache), out=out)
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1048576]
k, v = (x[pages].cpu().double().flatten(0, 1)[:1].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.08838834764831845 * q.cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.043:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
