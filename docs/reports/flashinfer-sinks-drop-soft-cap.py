"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-decode-tc 0.7.8: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch
# 2.11.0+cu130
# What it did: row 0, head 0 ignored the soft cap.
# It passes without any one of: a soft cap; sinks.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
q = torch.randn(1, 1, 128, **like)
k_cache = torch.randn(2, 16, 1, 128, **like)  # [page, slot, head, channel]
v_cache = torch.randn(2, 16, 1, 128, **like)
out = torch.full([1, 1, 128], torch.nan, **like)
q *= 8

wrapper = flashinfer.BatchDecodeWithAttentionSinkWrapper(
    float_workspace_buffer=torch.zeros([536870912], dtype=torch.uint8, device='cuda'),
    use_cuda_graph=False, backend='fa2',
)
wrapper.plan(
    torch.tensor([0, 1], dtype=torch.int32), torch.tensor([1], dtype=torch.int32),
    torch.tensor([1], dtype=torch.int32), 1, 1, 128, 16, window_left=-1,
    kv_data_type=torch.bfloat16, sm_scale=0.08838834764831845, logits_soft_cap=5.0,
    q_data_type=torch.bfloat16,
)
result, _ = wrapper.run(
    q, (k_cache, v_cache), torch.tensor([1.75], dtype=torch.float32, device='cuda'),
    0.08838834764831845, out=out, return_lse=True,
)
got = result.cpu().double()

# Row 0 in float64, as [head, token, channel]
pages = [1]
k, v = (x[pages].cpu().double().flatten(0, 1)[:1].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.08838834764831845 * q.cpu().double().transpose(0, 1) @ k.mT
logits = 5.0 * torch.tanh(logits / 5.0)
sinks = torch.tensor([1.75]).double().view(-1, 1, 1)
expected = ((logits - logits.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp() @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.00084:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 0, (query, head, channel) = {at}: "
                     f"got {got[at]:.6g}, expected {expected[at]:.6g}")
print("passed")
