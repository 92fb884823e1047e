"""SGLang's real scheduler, radix cache, allocator and model runner, on a CPU."""

import os
import sys
from unittest import mock

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

from pagefuzz.backends._interpreter import without_torchvision

# It needs the real torchvision, and only images need it.
sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = mock.MagicMock()
with without_torchvision():
    from pagefuzz._engines.sglang import Sglang


class SglangOnCpu(Sglang):
    def _facts(self):
        return super()._facts()._replace(max_context=256, max_tokens=1200, backend=None)
