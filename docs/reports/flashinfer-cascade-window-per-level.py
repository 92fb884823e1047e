"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-cascade 0.7.8: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch
# 2.11.0+cu130
# What it did: row 0, head 0 saw position 0, which the window hides; this is also the answer for no
# window.
# It passes without a window.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
q = torch.randn(1, 1, 128, **like)
k_cache = torch.randn(3, 1, 1, 128, **like)  # [page, slot, head, channel]
v_cache = torch.randn(3, 1, 1, 128, **like)

wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(
    num_levels=2, float_workspace_buffer=torch.zeros([536870912], dtype=torch.uint8, device='cuda'),
)
wrapper.plan(
    qo_indptr_arr=[torch.tensor([0, 1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)],
    paged_kv_indptr_arr=[torch.tensor([0, 1], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)],
    paged_kv_indices_arr=[torch.tensor([1], dtype=torch.int32), torch.tensor([2], dtype=torch.int32)],
    paged_kv_last_page_len=[torch.tensor([1], dtype=torch.int32), torch.tensor([1], dtype=torch.int32)],
    num_qo_heads=1, num_kv_heads=1, head_dim=128, page_size=1, causal=True, window_left=0,
    sm_scale=0.08838834764831845, q_data_type=torch.bfloat16,
)
result = wrapper.run(q, (k_cache, v_cache))
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1, 2]
k, v = (x[pages].cpu().double().flatten(0, 1)[:2].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.08838834764831845 * q.cpu().double().transpose(0, 1) @ k.mT
i, j = torch.arange(1, 2)[:, None], torch.arange(2)  # positions of queries and keys
logits[:, (j <= i - 1)] = -torch.inf
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.058:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.4g}, expected {expected[at]:.4g}")
print("passed")
