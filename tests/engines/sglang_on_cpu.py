"""SGLang's real scheduler, radix cache, allocator and model runner, with a CPU for the GPU.

Attention is its `torch_native` backend, or its `triton` backend under the interpreter.
"""

import os
import sys
from pathlib import Path
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

from triton.language.semantic import TritonSemantic

from pagefuzz.backends._interpreter import without_torchvision

sys.path.append(str(Path(__file__).parents[2] / "benchmarks/engines"))
# It needs the real torchvision, and only images need it.
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.MagicMock()
with without_torchvision():
    from sglang_faults import Faulty

sys.modules["sgl_kernel.speculative"] = mock.MagicMock()
from sglang.kernels.ops.speculative import cache_locs, reconstruct_tree, spec_tree  # noqa: E402

# For Intel's GPUs, it has Triton twins of the compiled operators that drafts need.
cache_locs._is_xpu = reconstruct_tree._is_xpu = spec_tree._is_xpu = True
# A quarter of the interpreter's time.
TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None


class SglangOnCpu(Faulty):
    """It has no fault unless a flag plants one."""

    def _facts(self):
        return super()._facts()._replace(max_context=256, max_tokens=1200, backend=None)
