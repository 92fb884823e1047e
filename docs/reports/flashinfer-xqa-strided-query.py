"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

# flashinfer-xqa 0.7.8: wrong output (check `output`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130
# What it did: row 1, head 3 read its query as if q were contiguous.
# It passes without Q sliced from a fused QKV.

import flashinfer
import torch

torch.manual_seed(0)
like = dict(dtype=torch.bfloat16, device='cuda')
i32 = dict(dtype=torch.int32, device='cuda')
q = torch.randn(2, 768, **like)[:, :512].unflatten(1, (4, -1))  # as from a fused QKV
k_cache = torch.randn(3, 16, 1, 128, **like)  # [page, slot, head, channel]
v_cache = torch.randn(3, 16, 1, 128, **like)
out = torch.full([2, 4, 128], torch.nan, **like)

result = flashinfer.decode.xqa_batch_decode_with_kv_cache(
    q, (k_cache, v_cache),
    workspace_buffer=torch.zeros([536870912], dtype=torch.uint8, device='cuda'),
    block_tables=torch.tensor([[1], [2]], **i32),
    seq_lens=torch.tensor([1, 2], dtype=torch.uint32, device='cuda'), max_seq_len=2,
    bmm1_scale=0.08838834764831845, out=out, enable_pdl=False,
)
got = result[1:2].cpu().double()

# Row 1 in float64, as [head, token, channel]
pages = [2]
k, v = (x[pages].cpu().double().flatten(0, 1)[:2].transpose(0, 1) for x in (k_cache, v_cache))
logits = 0.08838834764831845 * q[1:2].cpu().double().transpose(0, 1) @ k.mT
expected = (logits.softmax(-1) @ v).transpose(0, 1)

error = (got - expected).abs().nan_to_num(torch.inf)
at = tuple(map(int, torch.unravel_index(error.argmax(), error.shape)))
if error[at] > 0.045:  # more than rounding can explain
    raise SystemExit(f"FAILED output: row 1, (query, head, channel) = {at}: "
                     f"got {got[at]:.6g}, expected {expected[at]:.6g}")
print("passed")
