"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import make_dataclass
from functools import cache, partial
from itertools import accumulate, count
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from torch import Tensor

struct_type = cache(partial(make_dataclass, "struct", frozen=True))


class struct:
    def __new__(cls, **fields):
        return struct_type(tuple(sorted(fields)))(**fields)


Batch = Bucket = Layer = Limits = Model = Pool = Row = struct


FOUND = [
    'vllm/triton_mla 0.35.0: an exception (check `error`) on NVIDIA H100 80GB HBM3, torch 2.11.0+cu130',
    'OutOfMemoryError: out of memory, asking for 256.50 GiB, with 51.0 of 79.2 GiB of GPU memory free',
]
CASE = struct(
    dtype=torch.bfloat16, device=torch.device('cuda'), seed=0,
    knobs={
        'draft_tokens': 7, 'mixed_graphs': 1, 'blocks_outermost': 0, 'recurrent_state': 0,
        'short_chunks': 0,
    },
    limits=struct(max_rows=512, max_tokens=512, max_kv_len=131072, buckets=(), mask_kinds=()),
    pools=[struct(page_size=64, pages=513, scratch_page=0, layout='NHD', pages_per_block=1)],
    layers=[struct(id=0, q_heads=128, kv_heads=1, head_dim=192, scale=0.07216878364870322, pool=0,
                   v_head_dim=128, window=None, causal=True, softcap=None, sinks=None, alibi=None,
                   cache_dtype=None, k_scale=1.0, v_scale=1.0, latent=True, shares_cache=None,
                   value_dim=128)],
    steps=[struct(
        buffers='step 0', tokens=512, q_lens=[*[1] * 512], kv_lens=[*[1] * 512],
        requests=[*range(0, 512)],
        page_tables=[
            [
                [1, *[0] * 2047], [2, *[0] * 2047], [3, *[0] * 2047], [4, *[0] * 2047],
                [5, *[0] * 2047], [6, *[0] * 2047], [7, *[0] * 2047], [8, *[0] * 2047],
                [9, *[0] * 2047], [10, *[0] * 2047], [11, *[0] * 2047], [12, *[0] * 2047],
                [13, *[0] * 2047], [14, *[0] * 2047], [15, *[0] * 2047], [16, *[0] * 2047],
                [17, *[0] * 2047], [18, *[0] * 2047], [19, *[0] * 2047], [20, *[0] * 2047],
                [21, *[0] * 2047], [22, *[0] * 2047], [23, *[0] * 2047], [24, *[0] * 2047],
                [25, *[0] * 2047], [26, *[0] * 2047], [27, *[0] * 2047], [28, *[0] * 2047],
                [29, *[0] * 2047], [30, *[0] * 2047], [31, *[0] * 2047], [32, *[0] * 2047],
                [33, *[0] * 2047], [34, *[0] * 2047], [35, *[0] * 2047], [36, *[0] * 2047],
                [37, *[0] * 2047], [38, *[0] * 2047], [39, *[0] * 2047], [40, *[0] * 2047],
                [41, *[0] * 2047], [42, *[0] * 2047], [43, *[0] * 2047], [44, *[0] * 2047],
                [45, *[0] * 2047], [46, *[0] * 2047], [47, *[0] * 2047], [48, *[0] * 2047],
                [49, *[0] * 2047], [50, *[0] * 2047], [51, *[0] * 2047], [52, *[0] * 2047],
                [53, *[0] * 2047], [54, *[0] * 2047], [55, *[0] * 2047], [56, *[0] * 2047],
                [57, *[0] * 2047], [58, *[0] * 2047], [59, *[0] * 2047], [60, *[0] * 2047],
                [61, *[0] * 2047], [62, *[0] * 2047], [63, *[0] * 2047], [64, *[0] * 2047],
                [65, *[0] * 2047], [66, *[0] * 2047], [67, *[0] * 2047], [68, *[0] * 2047],
                [69, *[0] * 2047], [70, *[0] * 2047], [71, *[0] * 2047], [72, *[0] * 2047],
                [73, *[0] * 2047], [74, *[0] * 2047], [75, *[0] * 2047], [76, *[0] * 2047],
                [77, *[0] * 2047], [78, *[0] * 2047], [79, *[0] * 2047], [80, *[0] * 2047],
                [81, *[0] * 2047], [82, *[0] * 2047], [83, *[0] * 2047], [84, *[0] * 2047],
                [85, *[0] * 2047], [86, *[0] * 2047], [87, *[0] * 2047], [88, *[0] * 2047],
                [89, *[0] * 2047], [90, *[0] * 2047], [91, *[0] * 2047], [92, *[0] * 2047],
                [93, *[0] * 2047], [94, *[0] * 2047], [95, *[0] * 2047], [96, *[0] * 2047],
                [97, *[0] * 2047], [98, *[0] * 2047], [99, *[0] * 2047], [100, *[0] * 2047],
                [101, *[0] * 2047], [102, *[0] * 2047], [103, *[0] * 2047], [104, *[0] * 2047],
                [105, *[0] * 2047], [106, *[0] * 2047], [107, *[0] * 2047], [108, *[0] * 2047],
                [109, *[0] * 2047], [110, *[0] * 2047], [111, *[0] * 2047], [112, *[0] * 2047],
                [113, *[0] * 2047], [114, *[0] * 2047], [115, *[0] * 2047], [116, *[0] * 2047],
                [117, *[0] * 2047], [118, *[0] * 2047], [119, *[0] * 2047], [120, *[0] * 2047],
                [121, *[0] * 2047], [122, *[0] * 2047], [123, *[0] * 2047], [124, *[0] * 2047],
                [125, *[0] * 2047], [126, *[0] * 2047], [127, *[0] * 2047], [128, *[0] * 2047],
                [129, *[0] * 2047], [130, *[0] * 2047], [131, *[0] * 2047], [132, *[0] * 2047],
                [133, *[0] * 2047], [134, *[0] * 2047], [135, *[0] * 2047], [136, *[0] * 2047],
                [137, *[0] * 2047], [138, *[0] * 2047], [139, *[0] * 2047], [140, *[0] * 2047],
                [141, *[0] * 2047], [142, *[0] * 2047], [143, *[0] * 2047], [144, *[0] * 2047],
                [145, *[0] * 2047], [146, *[0] * 2047], [147, *[0] * 2047], [148, *[0] * 2047],
                [149, *[0] * 2047], [150, *[0] * 2047], [151, *[0] * 2047], [152, *[0] * 2047],
                [153, *[0] * 2047], [154, *[0] * 2047], [155, *[0] * 2047], [156, *[0] * 2047],
                [157, *[0] * 2047], [158, *[0] * 2047], [159, *[0] * 2047], [160, *[0] * 2047],
                [161, *[0] * 2047], [162, *[0] * 2047], [163, *[0] * 2047], [164, *[0] * 2047],
                [165, *[0] * 2047], [166, *[0] * 2047], [167, *[0] * 2047], [168, *[0] * 2047],
                [169, *[0] * 2047], [170, *[0] * 2047], [171, *[0] * 2047], [172, *[0] * 2047],
                [173, *[0] * 2047], [174, *[0] * 2047], [175, *[0] * 2047], [176, *[0] * 2047],
                [177, *[0] * 2047], [178, *[0] * 2047], [179, *[0] * 2047], [180, *[0] * 2047],
                [181, *[0] * 2047], [182, *[0] * 2047], [183, *[0] * 2047], [184, *[0] * 2047],
                [185, *[0] * 2047], [186, *[0] * 2047], [187, *[0] * 2047], [188, *[0] * 2047],
                [189, *[0] * 2047], [190, *[0] * 2047], [191, *[0] * 2047], [192, *[0] * 2047],
                [193, *[0] * 2047], [194, *[0] * 2047], [195, *[0] * 2047], [196, *[0] * 2047],
                [197, *[0] * 2047], [198, *[0] * 2047], [199, *[0] * 2047], [200, *[0] * 2047],
                [201, *[0] * 2047], [202, *[0] * 2047], [203, *[0] * 2047], [204, *[0] * 2047],
                [205, *[0] * 2047], [206, *[0] * 2047], [207, *[0] * 2047], [208, *[0] * 2047],
                [209, *[0] * 2047], [210, *[0] * 2047], [211, *[0] * 2047], [212, *[0] * 2047],
                [213, *[0] * 2047], [214, *[0] * 2047], [215, *[0] * 2047], [216, *[0] * 2047],
                [217, *[0] * 2047], [218, *[0] * 2047], [219, *[0] * 2047], [220, *[0] * 2047],
                [221, *[0] * 2047], [222, *[0] * 2047], [223, *[0] * 2047], [224, *[0] * 2047],
                [225, *[0] * 2047], [226, *[0] * 2047], [227, *[0] * 2047], [228, *[0] * 2047],
                [229, *[0] * 2047], [230, *[0] * 2047], [231, *[0] * 2047], [232, *[0] * 2047],
                [233, *[0] * 2047], [234, *[0] * 2047], [235, *[0] * 2047], [236, *[0] * 2047],
                [237, *[0] * 2047], [238, *[0] * 2047], [239, *[0] * 2047], [240, *[0] * 2047],
                [241, *[0] * 2047], [242, *[0] * 2047], [243, *[0] * 2047], [244, *[0] * 2047],
                [245, *[0] * 2047], [246, *[0] * 2047], [247, *[0] * 2047], [248, *[0] * 2047],
                [249, *[0] * 2047], [250, *[0] * 2047], [251, *[0] * 2047], [252, *[0] * 2047],
                [253, *[0] * 2047], [254, *[0] * 2047], [255, *[0] * 2047], [256, *[0] * 2047],
                [257, *[0] * 2047], [258, *[0] * 2047], [259, *[0] * 2047], [260, *[0] * 2047],
                [261, *[0] * 2047], [262, *[0] * 2047], [263, *[0] * 2047], [264, *[0] * 2047],
                [265, *[0] * 2047], [266, *[0] * 2047], [267, *[0] * 2047], [268, *[0] * 2047],
                [269, *[0] * 2047], [270, *[0] * 2047], [271, *[0] * 2047], [272, *[0] * 2047],
                [273, *[0] * 2047], [274, *[0] * 2047], [275, *[0] * 2047], [276, *[0] * 2047],
                [277, *[0] * 2047], [278, *[0] * 2047], [279, *[0] * 2047], [280, *[0] * 2047],
                [281, *[0] * 2047], [282, *[0] * 2047], [283, *[0] * 2047], [284, *[0] * 2047],
                [285, *[0] * 2047], [286, *[0] * 2047], [287, *[0] * 2047], [288, *[0] * 2047],
                [289, *[0] * 2047], [290, *[0] * 2047], [291, *[0] * 2047], [292, *[0] * 2047],
                [293, *[0] * 2047], [294, *[0] * 2047], [295, *[0] * 2047], [296, *[0] * 2047],
                [297, *[0] * 2047], [298, *[0] * 2047], [299, *[0] * 2047], [300, *[0] * 2047],
                [301, *[0] * 2047], [302, *[0] * 2047], [303, *[0] * 2047], [304, *[0] * 2047],
                [305, *[0] * 2047], [306, *[0] * 2047], [307, *[0] * 2047], [308, *[0] * 2047],
                [309, *[0] * 2047], [310, *[0] * 2047], [311, *[0] * 2047], [312, *[0] * 2047],
                [313, *[0] * 2047], [314, *[0] * 2047], [315, *[0] * 2047], [316, *[0] * 2047],
                [317, *[0] * 2047], [318, *[0] * 2047], [319, *[0] * 2047], [320, *[0] * 2047],
                [321, *[0] * 2047], [322, *[0] * 2047], [323, *[0] * 2047], [324, *[0] * 2047],
                [325, *[0] * 2047], [326, *[0] * 2047], [327, *[0] * 2047], [328, *[0] * 2047],
                [329, *[0] * 2047], [330, *[0] * 2047], [331, *[0] * 2047], [332, *[0] * 2047],
                [333, *[0] * 2047], [334, *[0] * 2047], [335, *[0] * 2047], [336, *[0] * 2047],
                [337, *[0] * 2047], [338, *[0] * 2047], [339, *[0] * 2047], [340, *[0] * 2047],
                [341, *[0] * 2047], [342, *[0] * 2047], [343, *[0] * 2047], [344, *[0] * 2047],
                [345, *[0] * 2047], [346, *[0] * 2047], [347, *[0] * 2047], [348, *[0] * 2047],
                [349, *[0] * 2047], [350, *[0] * 2047], [351, *[0] * 2047], [352, *[0] * 2047],
                [353, *[0] * 2047], [354, *[0] * 2047], [355, *[0] * 2047], [356, *[0] * 2047],
                [357, *[0] * 2047], [358, *[0] * 2047], [359, *[0] * 2047], [360, *[0] * 2047],
                [361, *[0] * 2047], [362, *[0] * 2047], [363, *[0] * 2047], [364, *[0] * 2047],
                [365, *[0] * 2047], [366, *[0] * 2047], [367, *[0] * 2047], [368, *[0] * 2047],
                [369, *[0] * 2047], [370, *[0] * 2047], [371, *[0] * 2047], [372, *[0] * 2047],
                [373, *[0] * 2047], [374, *[0] * 2047], [375, *[0] * 2047], [376, *[0] * 2047],
                [377, *[0] * 2047], [378, *[0] * 2047], [379, *[0] * 2047], [380, *[0] * 2047],
                [381, *[0] * 2047], [382, *[0] * 2047], [383, *[0] * 2047], [384, *[0] * 2047],
                [385, *[0] * 2047], [386, *[0] * 2047], [387, *[0] * 2047], [388, *[0] * 2047],
                [389, *[0] * 2047], [390, *[0] * 2047], [391, *[0] * 2047], [392, *[0] * 2047],
                [393, *[0] * 2047], [394, *[0] * 2047], [395, *[0] * 2047], [396, *[0] * 2047],
                [397, *[0] * 2047], [398, *[0] * 2047], [399, *[0] * 2047], [400, *[0] * 2047],
                [401, *[0] * 2047], [402, *[0] * 2047], [403, *[0] * 2047], [404, *[0] * 2047],
                [405, *[0] * 2047], [406, *[0] * 2047], [407, *[0] * 2047], [408, *[0] * 2047],
                [409, *[0] * 2047], [410, *[0] * 2047], [411, *[0] * 2047], [412, *[0] * 2047],
                [413, *[0] * 2047], [414, *[0] * 2047], [415, *[0] * 2047], [416, *[0] * 2047],
                [417, *[0] * 2047], [418, *[0] * 2047], [419, *[0] * 2047], [420, *[0] * 2047],
                [421, *[0] * 2047], [422, *[0] * 2047], [423, *[0] * 2047], [424, *[0] * 2047],
                [425, *[0] * 2047], [426, *[0] * 2047], [427, *[0] * 2047], [428, *[0] * 2047],
                [429, *[0] * 2047], [430, *[0] * 2047], [431, *[0] * 2047], [432, *[0] * 2047],
                [433, *[0] * 2047], [434, *[0] * 2047], [435, *[0] * 2047], [436, *[0] * 2047],
                [437, *[0] * 2047], [438, *[0] * 2047], [439, *[0] * 2047], [440, *[0] * 2047],
                [441, *[0] * 2047], [442, *[0] * 2047], [443, *[0] * 2047], [444, *[0] * 2047],
                [445, *[0] * 2047], [446, *[0] * 2047], [447, *[0] * 2047], [448, *[0] * 2047],
                [449, *[0] * 2047], [450, *[0] * 2047], [451, *[0] * 2047], [452, *[0] * 2047],
                [453, *[0] * 2047], [454, *[0] * 2047], [455, *[0] * 2047], [456, *[0] * 2047],
                [457, *[0] * 2047], [458, *[0] * 2047], [459, *[0] * 2047], [460, *[0] * 2047],
                [461, *[0] * 2047], [462, *[0] * 2047], [463, *[0] * 2047], [464, *[0] * 2047],
                [465, *[0] * 2047], [466, *[0] * 2047], [467, *[0] * 2047], [468, *[0] * 2047],
                [469, *[0] * 2047], [470, *[0] * 2047], [471, *[0] * 2047], [472, *[0] * 2047],
                [473, *[0] * 2047], [474, *[0] * 2047], [475, *[0] * 2047], [476, *[0] * 2047],
                [477, *[0] * 2047], [478, *[0] * 2047], [479, *[0] * 2047], [480, *[0] * 2047],
                [481, *[0] * 2047], [482, *[0] * 2047], [483, *[0] * 2047], [484, *[0] * 2047],
                [485, *[0] * 2047], [486, *[0] * 2047], [487, *[0] * 2047], [488, *[0] * 2047],
                [489, *[0] * 2047], [490, *[0] * 2047], [491, *[0] * 2047], [492, *[0] * 2047],
                [493, *[0] * 2047], [494, *[0] * 2047], [495, *[0] * 2047], [496, *[0] * 2047],
                [497, *[0] * 2047], [498, *[0] * 2047], [499, *[0] * 2047], [500, *[0] * 2047],
                [501, *[0] * 2047], [502, *[0] * 2047], [503, *[0] * 2047], [504, *[0] * 2047],
                [505, *[0] * 2047], [506, *[0] * 2047], [507, *[0] * 2047], [508, *[0] * 2047],
                [509, *[0] * 2047], [510, *[0] * 2047], [511, *[0] * 2047], [512, *[0] * 2047],
            ],
        ],
        new_slots=[[*range(64, 32832, 64)]],
        row_spans=[
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [], [],
            [], [], [], [], [], [],
        ],
        host={'bucket': None, 'max_q_len': 1, 'max_kv_len': 1, 'is_capture': False},
    )],
)


# The code under test
class Unsupported(Exception):
    """Raise it, with the reason, to refuse a scenario. Refusals are counted and shown."""


def attention_layers(model: Model) -> list[Layer]:
    return [layer for layer in model.layers if layer.kv_heads]


def to_fp8(tokens: Tensor, scale: float | Tensor, dtype: torch.dtype) -> Tensor:
    """For a library whose append takes tokens that are already in the cache's dtype."""
    largest = torch.finfo(dtype).max
    return (tokens.float() / scale).clamp_(-largest, largest).to(dtype)


_KERNELS: WeakKeyDictionary[object, Callable[[], None]] = WeakKeyDictionary()
_LIBRARY = torch.library.Library("recordable", "FRAGMENT")
_LIBRARY.define("launch(Tensor(a!) handle) -> ()")
_LIBRARY.impl("launch", lambda handle: _KERNELS[handle.untyped_storage()](), "CPU")


def launch(kernel: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """As on a GPU, the kernel may read its tensors, and a replay gets the capture's arguments."""
    handle = torch.zeros(1)
    _KERNELS[handle.untyped_storage()] = lambda: kernel(*args, **kwargs)
    torch.ops.recordable.launch(handle)


INTERPRETED = triton.knobs.runtime.interpret
MAX_INTERPRETED_HEADS = 12


def prepare_interpreter(layers: list[Layer]) -> None:
    if INTERPRETED:
        if sum(layer.q_heads for layer in layers) > MAX_INTERPRETED_HEADS:
            raise Unsupported(f"over {MAX_INTERPRETED_HEADS} heads are too slow to interpret")
        make_launches_recordable()
        cast_to_e4m3_as_gpus_do()


@cache
def make_launches_recordable() -> None:
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run
    InterpretedFunction.run = lambda *args, **kwargs: launch(run, *args, **kwargs)


@cache
def cast_to_e4m3_as_gpus_do() -> None:
    """The interpreter's cast does not saturate, and loses the carry when it rounds up."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def converted(numbers: Any, source: Any, target: Any, rounding: Any) -> Any:
        if target != triton.language.float8e4nv or numbers.dtype.kind != "f":
            return convert(numbers, source, target, rounding)
        return to_fp8(torch.tensor(numbers), 1.0, torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = converted


MAX_DRAFT_ROW = 16


class TokenOrder(NamedTuple):
    # For each of the engine's tokens, the step's token; and the other way round.
    gather: Tensor
    scatter: Tensor


class Runner:
    # The scheduler runs no further ahead, and the engine's pinned buffers rely on that.
    STEPS_IN_FLIGHT = 1

    def __init__(self, model: Model, limits: Limits) -> None:
        self.model, self.limits, self.device = model, limits, model.device
        self.layers = attention_layers(model)
        prepare_interpreter(self.layers)
        self.orders: dict[Bucket | None, TokenOrder] = {}
        # For the buckets whose attention the engine keeps out of its graphs, by layer.
        self.piecewise_inputs: dict[Bucket, dict[int, tuple[Tensor, ...]]] = {}
        self.piecewise_outputs: dict[Bucket, dict[int, Tensor]] = {}
        # Each request's row in the engine's tables.
        self.request_rows: dict[int | None, int] = {}
        self.in_flight: deque[torch.Event] = deque()
        # Set by `prepare` if the step's attention reads new tokens before they are cached.
        self.reads_new_tokens = False

    def capture(self, batch: Batch) -> int | None:
        """Prepares the engine's own capture batch and returns its tokens, if it has the graph."""
        raise NotImplementedError

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        raise NotImplementedError

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        """Builds the metadata for these live rows. Returns the tokens, with the padding."""
        raise NotImplementedError

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        """Each tensor is `[tokens, channels]`. A layer that shares a cache gets no K and V."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> None:
        self.batch, bucket = batch, batch.bucket
        if batch.is_capture:
            assert bucket
            self._plan_capture(batch, bucket)
            return
        self._wait_for_old_steps()
        rows = self.ordered([row for row in batch.rows if not row.is_padding])
        self._assign_request_rows(rows)
        order = self._token_order(batch, rows, self.prepare(batch, rows))
        if bucket and bucket not in self.piecewise_inputs:
            for static, new in zip(self.orders[bucket], order, strict=True):
                static.copy_(new)
        else:
            self.orders[bucket] = order
        if bucket in self.piecewise_inputs:
            # Attention runs eagerly, and the graph that follows only hands over its output.
            for layer in self.layers:
                inputs = self.piecewise_inputs[bucket][layer.id]
                self._attend(layer, inputs, self.piecewise_outputs[bucket][layer.id])

    def write(self, layer: Layer, k: Tensor, v: Tensor) -> None:
        self.new_kv = k, v

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        inputs = (q, *self.new_kv) if layer.shares_cache is None else (q,)
        if (bucket := self.batch.bucket) in self.piecewise_inputs:
            self.piecewise_inputs[bucket][layer.id] = inputs
            return self.piecewise_outputs[bucket][layer.id]
        return self._attend(layer, inputs, out)

    def upload(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def _plan_capture(self, batch: Batch, bucket: Bucket) -> None:
        if tokens := self.capture(batch):
            self.orders[bucket] = TokenOrder(
                *(self.upload([0] * n) for n in (tokens, bucket.tokens))
            )
            return
        self.piecewise_inputs[bucket] = {}
        self.piecewise_outputs[bucket] = {
            layer.id: torch.empty(
                (bucket.tokens, layer.q_heads, layer.value_dim),
                dtype=self.model.dtype,
                device=self.device,
            )
            for layer in self.layers
        }

    def _wait_for_old_steps(self) -> None:
        if self.device.type == "cuda":
            # This event follows the last step's work.
            self.in_flight.append(torch.Event(self.device))
            self.in_flight[-1].record()
            if len(self.in_flight) == self.STEPS_IN_FLIGHT:
                self.in_flight.popleft().synchronize()

    def _assign_request_rows(self, rows: Sequence[Row]) -> None:
        """A request that stays keeps its row, and a new one gets a row that another has left."""
        self.staying = self.request_rows.keys() & {row.request for row in rows}
        self.request_rows = {request: self.request_rows[request] for request in self.staying}
        taken = set(self.request_rows.values())
        free = (index for index in count() if index not in taken)
        self.request_rows |= {
            row.request: next(free) for row in rows if row.request not in self.staying
        }

    def _token_order(self, batch: Batch, rows: Sequence[Row], tokens: int) -> TokenOrder:
        starts = accumulate((row.q_len for row in batch.rows), initial=0)
        start_of = {row.request: start for row, start in zip(batch.rows, starts, strict=False)}
        live = np.concatenate([start_of[row.request] + np.arange(row.q_len) for row in rows])
        scatter = np.full(len(batch.slots[0]), -1)
        scatter[live] = np.arange(len(live))
        # The engine's padding gets the junk of the step's own padding, if there is any.
        junk = np.flatnonzero(scatter < 0) if len(live) < len(scatter) else live
        gather = np.concatenate([live, np.resize(junk, tokens - len(live))])
        return TokenOrder(self.upload(gather), self.upload(scatter.clip(min=0)))

    def _attend(self, layer: Layer, inputs: Sequence[Tensor], out: Tensor) -> Tensor:
        order, (q, *new_kv) = self.orders[self.batch.bucket], inputs
        if layer.cache_dtype and self.reads_new_tokens:
            # Otherwise a token would have two right values: as it came, and as it was cached.
            fp8, scales = getattr(torch, layer.cache_dtype), (layer.k_scale, layer.v_scale)
            new_kv = [
                (to_fp8(tokens, scale, fp8).float() * scale).to(q.dtype)
                for tokens, scale in zip(new_kv, scales, strict=False)
            ]
        flat = [each.flatten(1) for each in (q, *new_kv)]
        if q.is_contiguous():
            flat = [each.index_select(0, order.gather) for each in flat]
        else:
            fused = torch.cat(flat, 1).index_select(0, order.gather)
            flat = list(fused.split([each.shape[1] for each in flat], 1))
        result = self.forward(layer, *flat).view(-1, *out.shape[1:])
        return torch.index_select(result, 0, order.scatter, out=out)


os.environ.setdefault("VLLM_HAS_FLASHINFER_CUBIN", "1")
os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm import platforms
    from vllm.config import (
        CompilationConfig,
        CUDAGraphMode,
        DeviceConfig,
        VllmConfig,
        set_current_vllm_config,
    )
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder
    from vllm.platforms.interface import DeviceCapability
    from vllm.plugins import load_general_plugins
    from vllm.utils import torch_utils
    from vllm.utils.flashinfer import has_flashinfer
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.fa_utils import is_fa_version_supported
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts
    from vllm.v1.kv_cache_interface import (
        KVCacheConfig,
        KVCacheGroup,
        KVCacheTensor,
        compute_layout_strides,
    )
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer as HostBuffer
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.attn_utils import (
        bind_kv_caches,
        build_slot_mappings_by_layer,
        init_attn_backend,
    )
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.cudagraph_utils import prepare_inputs_to_capture
    from vllm.v1.worker.gpu.input_batch import InputBuffers, prepare_pos_seq_lens
    from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids
    from vllm.v1.worker.gpu.model_states import default as default_state
    from vllm.v1.worker.utils import (
        KVBlockZeroer,
        allocate_kv_cache,
        customize_layer_config,
        select_common_block_size,
    )
    from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

    if INTERPRETED:
        # As vLLM's CPU worker does: without a GPU, no memory can be pinned.
        buffer_utils.UvaBuffer, torch_utils.PIN_MEMORY = HostBuffer, False


class BlockIds:
    """The engine's ids for a pool's blocks. The scratch block and block 0 trade places."""

    def __init__(self, pool: Pool, device: torch.device, spacing: int = 1) -> None:
        """With a `spacing` of 2, the odd ids are left for other uses."""
        self.pool, self.span, self.spacing = pool, pool.pages_per_block, spacing
        self.size, self.count = pool.page_size * self.span, pool.pages // self.span * spacing
        self.scratch = pool.scratch_page // self.span
        ids = torch.arange(pool.pages // self.span)
        ids[0], ids[self.scratch] = self.scratch, 0
        self.ids = (ids * spacing).to(device)

    def of_pages(self, pages: Sequence[int]) -> list[int]:
        traded = {0: self.scratch, self.scratch: 0}
        blocks = (page // self.span for page in pages[:: self.span])
        return [traded.get(block, block) * self.spacing for block in blocks]

    def of_slots(self, slots: Tensor) -> Tensor:
        return self.ids[slots // self.size] * self.size + slots % self.size


class EngineCache:
    """A `CacheStorage`. It is empty until the engine has started, and `bind` is called."""

    def bind(self, ids: BlockIds, k: Tensor, v: Tensor) -> None:
        """Each is a `[blocks, slots, heads, dim]` view, whose blocks may be a kernel's own."""
        self.ids, self.halves, self.size = ids, (k, v), k.shape[1]
        starts = torch.arange(0, ids.pool.pages * ids.pool.page_size, self.size, device=k.device)
        self.order = ids.of_slots(starts) // self.size

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        places = self.ids.of_slots(pages * self.ids.pool.page_size + slots)
        for half, tokens in zip(self.halves, (k, v), strict=True):
            put(half, (places // self.size, places % self.size), tokens)

    def read(self) -> tuple[Tensor, Tensor]:
        shape = (self.ids.pool.pages, self.ids.pool.page_size)
        k, v = (half[self.order].reshape(*shape, *half.shape[2:]) for half in self.halves)
        return k, v


def put(cache: Tensor, places: tuple[Tensor, ...], values: Tensor) -> None:
    # In the mode that backends run in, a GPU would sort the places and copy the whole cache.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    cache.index_put_(places, values)
    torch.set_deterministic_debug_mode(mode)


def empty_caches(model: Model, kind: type[EngineCache]) -> dict[int, EngineCache]:
    return {layer.id: kind() for layer in attention_layers(model) if layer.shares_cache is None}


CACHE_DTYPES = {None: "auto", "float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
LATENT_RANK, HEAD_DIM, ROPE_DIM = 512, 128, 64
COPIES = LATENT_RANK // HEAD_DIM


def name_of(layer_id: int) -> str:
    return f"model.layers.{layer_id}.self_attn.attn"


@cache
def default_config(device: str) -> Any:
    eager = CompilationConfig(mode=0, custom_ops=["all"])
    config = VllmConfig(
        device_config=DeviceConfig(device), compilation_config=eager
    )
    config.kernel_config.enable_jit_warmup = False
    return config


def engine_config(model: Model, limits: Limits, drafts: int) -> Any:
    """vLLM's defaults, with the little that attention reads of a checkpoint and a draft model."""
    config, layers = copy(default_config(model.device.type)), attention_layers(model)
    for part in ("attention_config", "cache_config", "compilation_config", "scheduler_config"):
        setattr(config, part, copy(getattr(config, part)))
    config.model_config = SimpleNamespace(
        dtype=model.dtype,
        max_model_len=max([limits.max_kv_len, *(each.max_q_len for each in limits.buckets)]),
        is_mm_prefix_lm=bool(limits.mask_kinds),
        is_diffusion=False,
        is_hybrid=False,
        is_moe=False,
        rswa_window=None,
        hf_text_config=SimpleNamespace(
            kv_lora_rank=LATENT_RANK,
            qk_nope_head_dim=HEAD_DIM,
            qk_rope_head_dim=ROPE_DIM,
            v_head_dim=HEAD_DIM,
        ),
        get_head_size=lambda: head_size(layers[0]),
        get_num_attention_heads=lambda parallel_config: layers[0].q_heads,
        get_num_kv_heads=lambda parallel_config: layers[0].kv_heads,
    )
    if drafts:
        config.speculative_config = SimpleNamespace(
            method="mtp",
            num_speculative_tokens=drafts,
            max_num_new_slots_for_drafting=0,
            enable_adaptive_verification=False,
            speculator_config=SimpleNamespace(parallel_drafting=False),
        )
    # As with --kv-cache-dtype, and --kv-cache-dtype-skip-layers for the others.
    fp8 = {layer.cache_dtype for layer in layers} - {None}
    config.cache_config.cache_dtype = CACHE_DTYPES[fp8.pop() if len(fp8) == 1 else None]
    config.attention_config.use_non_causal = not all(layer.causal for layer in layers)
    if not model.knobs.get("trtllm", 1):
        config.attention_config.use_trtllm_attention = False
    config.scheduler_config.max_num_seqs = limits.max_rows
    config.scheduler_config.max_num_batched_tokens = max(
        limits.max_tokens, limits.max_rows * (1 + drafts)
    )
    config.compilation_config.static_forward_context = {}
    return config


def head_size(layer: Layer) -> int:
    return LATENT_RANK + ROPE_DIM if layer.latent else layer.head_dim


def objections(backend: Any, layer: Layer, dtype: torch.dtype, block_size: int | None) -> list[str]:
    """What vLLM says when this backend is asked for by name."""
    hopper = DeviceCapability(9, 0)
    reasons: list[str] = backend.validate_configuration(
        head_size=head_size(layer),
        dtype=dtype,
        kv_cache_dtype=CACHE_DTYPES[layer.cache_dtype],
        block_size=block_size,
        use_mla=layer.latent,
        has_sink=bool(layer.sinks),
        use_sparse=False,
        use_mm_prefix=False,
        use_per_head_quant_scales=False,
        device_capability=(
            not INTERPRETED and platforms.current_platform.get_device_capability()
        )
        or hopper,
        attn_type="decoder",
        has_sliding_window=bool(layer.window),
        use_non_causal=not layer.causal,
    )
    return reasons


class UpProjection(torch.nn.Module):
    """MLA's `kv_b_proj`, with weights that only select, so that they add no rounding.

    The latent is four copies of a token's 128 channels, and head `h` takes K and V from copy
    `h % 4`. The absorbed and the expanded path then both compute the scenario's layer.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        copies = torch.eye(LATENT_RANK).view(COPIES, 1, HEAD_DIM, LATENT_RANK)
        weight = copies[torch.arange(heads) % COPIES].repeat(1, 2, 1, 1).flatten(0, 2)
        self.weight, self.quant_method = torch.nn.Parameter(weight, requires_grad=False), None

    def forward(self, latent: Tensor) -> tuple[Tensor, None]:
        return latent @ self.weight.T, None


def attention_module(backend: Any, layer: Layer, model: Model, config: Any) -> Any:
    pool = model.pools[layer.pool]
    if reasons := objections(backend, layer, model.dtype, pool.page_size * pool.pages_per_block):
        raise Unsupported(f"vLLM says: {'; '.join(reasons)}")
    cache_config, owner = copy(config.cache_config), layer.shares_cache
    cache_config.cache_dtype = CACHE_DTYPES[layer.cache_dtype]
    common = {
        "num_heads": layer.q_heads,
        "scale": layer.scale,
        "cache_config": cache_config,
        "prefix": name_of(layer.id),
        "kv_sharing_target_layer_name": None if owner is None else name_of(owner),
        "attn_backend": backend,
    }
    if layer.latent:
        module = MLAAttention(
            **common,
            qk_nope_head_dim=HEAD_DIM,
            qk_rope_head_dim=ROPE_DIM,
            v_head_dim=HEAD_DIM,
            q_lora_rank=None,
            kv_lora_rank=LATENT_RANK,
            kv_b_proj=UpProjection(layer.q_heads),
        )
    else:
        module = Attention(
            **common,
            head_size=layer.head_dim,
            num_kv_heads=layer.kv_heads,
            alibi_slopes=layer.alibi and list(layer.alibi),
            logits_soft_cap=layer.softcap,
            per_layer_sliding_window=layer.window,
            mm_prefix_clamp_sliding_window=True,
            **({"sinks": torch.tensor(layer.sinks)} if layer.sinks else {}),
        )
    module.process_weights_after_loading()
    if layer.cache_dtype:  # For any other cache, vLLM drops a checkpoint's scales.
        for half, scale in (("k", layer.k_scale), ("v", layer.v_scale)):
            getattr(module, f"_{half}_scale").fill_(scale)
            getattr(module, f"_{half}_scale_cpu").fill_(scale)
            setattr(module, f"_{half}_scale_float", scale)
    return module


STATE_BYTE = 0xFF


class Cache(EngineCache):
    """pagefuzz sees a block that holds state as it was before, but for what a step changed."""

    # The blocks that hold state throughout, which lie between attention's.
    state: Tensor | None = None
    # The ids of those that hold it for one step, and what they held before.
    loan: tuple[Tensor, Tensor] | None = None

    def share(self, view: Tensor, blocks: int, parts: int) -> None:
        """The scenario's blocks have even ids, and each is `parts` of vLLM's."""
        self.blocks = view.view(torch.uint8).unflatten(0, (blocks * parts, -1))
        self.state = self.blocks.unflatten(0, (-1, 2, parts))[:, 1].fill_(STATE_BYTE)

    def lend(self, ids: Sequence[int]) -> None:
        self.take_back(STATE_BYTE)
        if ids:
            places = torch.tensor(ids).to(self.blocks.device, non_blocking=True)
            self.loan = places, self.blocks[places]
            put(self.blocks, (places,), self.blocks.new_full((), STATE_BYTE))

    def take_back(self, due: int) -> None:
        """A byte that is not `due` stays, and so shows as damage to the cache."""
        if self.loan:
            (places, before), self.loan = self.loan, None
            now = self.blocks[places]
            put(self.blocks, (places,), torch.where(now == due, before, now))

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        self.take_back(STATE_BYTE)
        super().load(pages, slots, k, v)

    def read(self) -> tuple[Tensor, Tensor]:
        self.take_back(STATE_BYTE)
        if self.state is not None and (self.state != STATE_BYTE).any():
            raise RuntimeError("a block that holds a recurrent layer's state was written to")
        return super().read()


class Turnover:
    """Takes each new block of one group from a recurrent layer, and gives it each freed one."""

    def __init__(self, caches: Sequence[Cache], block_size: int, zeroer: Any) -> None:
        self.caches, self.block_size, self.zeroer = caches, block_size, zeroer
        self.held: set[int] = set()

    def step(self, tables: Sequence[list[int]], contexts: Sequence[int]) -> None:
        """`contexts` has each row's tokens from before this step."""
        firsts = (-(-context // self.block_size) for context in contexts)
        new = [
            block for table, first in zip(tables, firsts, strict=True) for block in table[first:]
        ]
        for cache in self.caches:
            cache.lend(new)
        self.zeroer.zero_block_ids(new)
        # Evicted entries are negative.
        before, self.held = self.held, {block for table in tables for block in table if block > 0}
        for cache in self.caches:
            cache.take_back(0)
            cache.lend(sorted(before - self.held))


class Group(NamedTuple):
    """Layers with one block table. `vllm` is their `KVCacheGroup`."""

    vllm: Any
    layers: list[Layer]
    ids: BlockIds

    def blocks(self, pages: tuple[tuple[int, ...], ...], kv_len: int) -> list[int]:
        """vLLM may give a window's layers smaller blocks than were asked for."""
        blocks, parts = self.ids.of_pages(pages[self.layers[0].pool]), self.parts()
        needed = -(-kv_len // self.vllm.block_size)
        return [block * parts + part for block in blocks for part in range(parts)][:needed]

    def parts(self) -> int:
        return self.ids.size // int(self.vllm.block_size)

    def block_count(self) -> int:
        return self.ids.count * self.parts()


class LatentCache(Cache):
    """Holds each token as `UpProjection` reads it."""

    def load(self, pages: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> None:
        whole = torch.cat([*[k[..., :HEAD_DIM]] * COPIES, k[..., HEAD_DIM:]], -1)
        super().load(pages, slots, whole[..., :LATENT_RANK], whole[..., LATENT_RANK:])

    def read(self) -> tuple[Tensor, Tensor]:
        latent, rope = super().read()
        bits = latent.view(torch.uint8).unflatten(-1, (COPIES, -1))
        # Where the copies disagree, this differs from them all, so the damage shows.
        agree = (bits == bits[..., :1, :]).all(-2)
        v = torch.where(agree, bits[..., 0, :], ~bits[..., 0, :]).view(latent.dtype)
        return torch.cat([v, rope], -1), v


def cache_groups(backend: Any, model: Model, owners: list[Layer], config: Any) -> list[Group]:
    """A group has one causal flag, and its builders may plan for one scale and one soft cap."""
    spacing = 1 + model.knobs["recurrent_state"]
    ids = [BlockIds(pool, model.device, spacing) for pool in model.pools]
    alike: dict[object, list[Layer]] = {}
    for each in owners:
        options = (each.window, each.scale, each.softcap, bool(each.sinks), each.cache_dtype)
        alike.setdefault((each.pool, each.causal, options), []).append(each)
    groups = []
    for layers in alike.values():
        config.cache_config.block_size = ids[layers[0].pool].size
        configs = {name_of(each.id): layer_config(backend, each, config) for each in layers}
        groups.append(Group(KVCacheGroup.from_layers(configs), layers, ids[layers[0].pool]))
    config.cache_config.num_gpu_blocks = max(each.block_count() for each in groups)
    config.cache_config.kv_cache_layout = layout_of(backend, model, groups).name
    return groups


def layer_config(backend: Any, layer: Layer, config: Any) -> Any:
    name = name_of(layer.id)
    module = config.compilation_config.static_forward_context[name]
    found = customize_layer_config(backend, module.get_kv_cache_config(config), name)
    if found.spec.state_content_bytes or found.spec.num_head_slots:
        raise Unsupported("its cache has a packed format of its own")
    return found


def layout_of(backend: Any, model: Model, groups: list[Group]) -> Any:
    """vLLM has one for all layers. With blocks outermost, it cannot split them for a kernel."""
    sizes = [each.vllm.block_size for each in groups]
    is_whole = all(select_common_block_size(size, [backend]) == size for size in sizes)
    outer = "BL" if model.knobs["blocks_outermost"] and is_whole else "LB"
    wanted = outer + {"NHD": "NHC", "HND": "HNC"}[model.pools[0].layout]
    layouts = get_supported_kv_cache_layouts([backend])
    return next((each for each in layouts if each.name == wanted), layouts[0])


def allocate(
    group: Group, kernel_block: int, config: Any, caches: Mapping[int, Cache]
) -> dict[str, Tensor]:
    """By layer name. Layers of one shape share an allocation."""
    layout, blocks = config.cache_config.get_resolved_kv_cache_layout(), group.block_count()
    specs, views = group.vllm.kv_cache_specs, dict[str, Tensor]()
    owners = {name_of(layer.id): layer for layer in group.layers}
    for spec in dict.fromkeys(specs[name] for name in owners):
        names = [name for name in owners if specs[name] == spec]
        strides = compute_layout_strides(spec, blocks, len(names), layout)
        size = len(names) * blocks * spec.page_size_bytes
        plan = KVCacheConfig(
            blocks, [KVCacheTensor(size, names, *strides[:2])], [group.vllm]
        )
        views |= allocate_kv_cache(plan, group.ids.ids.device, layout, [kernel_block])
    for name, layer in owners.items():
        view, cache = views[name], caches[layer.id]
        if group.ids.spacing > 1:
            cache.share(view, group.ids.count, group.parts())
        view = view.view(getattr(torch, layer.cache_dtype)) if layer.cache_dtype else view
        halves = view.transpose(1, 2).split(LATENT_RANK if layer.latent else layer.head_dim, -1)
        cache.bind(group.ids, *halves)
    return views


with mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ""} if INTERPRETED else {}):
    from vllm.platforms import current_platform
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
        triton_reshape_and_cache_flash,
        triton_reshape_and_cache_flash_per_token_head_quant,
    )
    from vllm.v1.attention.ops.triton_unified_attention import MAX_3D_QUERY_LEN, unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode


def refuse_other_conventions(layer: Layer, batch: Batch) -> None:
    if not layer.causal and layer.window and batch.max_q_len > layer.window:
        raise Unsupported("its non-causal window also has a right edge")
    if not layer.causal and layer.alibi and batch.max_q_len > 1:
        raise Unsupported("its ALiBi is linear in the key's position, so it must be causal")
    if not layer.causal and any(row.spans for row in batch.rows):
        raise Unsupported("its spans only add to the causal mask")


def mm_prefix_ranges(row: Row) -> list[tuple[int, int]]:
    return [(span[0], span[-1]) for span in row.spans]


@contextmanager
def pretend_hopper() -> Iterator[None]:
    """For the interpreter: the cache write picks its tile and allows FP8 by compute capability."""
    if not INTERPRETED:
        yield
        return
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(current_platform, "has_device_capability", return_value=True),
    ):
        yield


def check_kv_sharing(layers: list[Layer]) -> None:
    """A layer that reads another's cache gets that layer's block table and causal flag."""
    rules = {layer.id: (layer.window, layer.causal) for layer in layers}
    for layer in layers:
        if layer.shares_cache is not None:
            window, causal = rules[layer.shares_cache]
            if causal != layer.causal or (window and (layer.window or window + 1) > window):
                raise Unsupported("a layer sees further than the one whose cache it reads")


def fits_drafts(bucket: Bucket) -> bool:
    """A bucket with too few tokens to fill all its rows is one for mixed batches."""
    return 1 < bucket.max_q_len <= MAX_DRAFT_ROW and bucket.tokens >= bucket.rows * bucket.max_q_len


class VllmRunner(Runner):
    """A subclass has the name of its backend in vLLM's registry."""

    STEPS_IN_FLIGHT = 2

    @staticmethod
    def allocate_caches(model: Model) -> dict[int, EngineCache]:
        return empty_caches(model, LatentCache if attention_layers(model)[0].latent else Cache)

    def __init__(self, model: Model, cache: Mapping[int, Cache], limits: Limits) -> None:
        super().__init__(model, limits)
        check_kv_sharing(self.layers)
        drafts = model.knobs["draft_tokens"]
        lengths = (each.max_q_len for each in limits.buckets if fits_drafts(each))
        self.decode_len = min(lengths, default=1 + drafts) if drafts else 1
        self.config = engine_config(model, limits, self.decode_len - 1)
        # MLA's layers and the config hold each other, and so the caches, until a full collection.
        weakref.finalize(self, self.config.compilation_config.static_forward_context.clear)
        self.size_graphs()
        load_general_plugins()
        # A workspace never shrinks, and one model's can take most of the GPU.
        reset_workspace_manager()
        init_workspace_manager(self.device)
        with set_current_vllm_config(self.config):
            try:
                self.start(AttentionBackendEnum[self.backend_name()].get_class(), cache)
            except NotImplementedError as refusal:
                raise Unsupported(f"vLLM says: {refusal}") from refusal
        self.start_tables()

    def backend_name(self) -> str:
        return type(self).__name__.upper()

    def size_graphs(self) -> None:
        graphs, modes = self.config.compilation_config, CUDAGraphMode
        sizes = {each.tokens for each in self.limits.buckets}
        sizes |= {
            each.rows * each.max_q_len for each in self.limits.buckets if self.is_decode(each)
        }
        graphs.cudagraph_capture_sizes = sorted(sizes)
        graphs.max_cudagraph_capture_size = max(sizes, default=0)
        mode = modes.FULL if self.model.knobs["mixed_graphs"] else modes.FULL_AND_PIECEWISE
        graphs.cudagraph_mode = mode if sizes else modes.NONE

    def is_decode(self, bucket: Bucket) -> bool:
        verifies_drafts = bucket.max_q_len == self.decode_len and fits_drafts(bucket)
        return bucket.max_q_len == 1 or verifies_drafts

    def start(self, backend: Any, cache: Mapping[int, Cache]) -> None:
        model, config = self.model, self.config
        with set_default_torch_dtype(model.dtype), self.device, pretend_hopper():
            self.modules = {
                name_of(each.id): attention_module(backend, each, model, config)
                for each in self.layers
            }
        owners = [layer for layer in self.layers if layer.shares_cache is None]
        self.groups = cache_groups(backend, model, owners, config)
        self.kv_cache_config = KVCacheConfig(
            config.cache_config.num_gpu_blocks, [], [group.vllm for group in self.groups]
        )
        with self.context_chunks():
            self.attn_groups, graphs, kernel_blocks = init_attn_backend(
                self.kv_cache_config, config, self.device
            )
        self.graph_support = graphs.min_cg_support.value
        every_group = [group for groups in self.attn_groups for group in groups]
        for group in every_group:
            options = getattr(group.get_metadata_builder(), "global_hyperparameters", None)
            if options and not options.has_same_all_params:
                raise Unsupported("it plans alike for a layer and the one whose cache it reads")
        for group, attending in zip(self.groups, self.attn_groups, strict=True):
            # FlexAttention sizes its mask by this, and here each group has blocks of its own.
            for builder in (each.get_metadata_builder() for each in attending):
                builder.cache_config = copy(config.cache_config)
                builder.cache_config.num_gpu_blocks = group.block_count()
        views: dict[str, Tensor] = {}
        for group, kernel_block in zip(self.groups, kernel_blocks, strict=True):
            views |= allocate(group, kernel_block, config, cache)
        bind_kv_caches(views, self.modules, self.kv_cache_config, config, every_group)
        self.turnovers: dict[int, Turnover] = {}
        for index, group in enumerate(self.groups if model.knobs["recurrent_state"] else ()):
            # One for each group, since here each has block ids of its own.
            blocks = group.block_count()
            zeroer = KVBlockZeroer(
                self.device, self.attn_groups[index], kernel_blocks, self.modules, blocks
            )
            caches = [cache[layer.id] for layer in group.layers]
            self.turnovers[index] = Turnover(caches, group.vllm.block_size, zeroer)

    def context_chunks(self) -> Any:
        """MLA reads a prefill's context in chunks of up to 64k tokens, which few scenarios fill."""
        if not self.model.knobs.get("short_chunks"):
            return nullcontext()
        block = max(group.ids.size for group in self.groups)
        size = (self.limits.max_kv_len // 2 // block + 1) * block
        method = "determine_chunked_prefill_workspace_size"
        return mock.patch.object(MLACommonMetadataBuilder, method, return_value=size)

    def start_tables(self) -> None:
        rows, groups = self.limits.max_rows, self.kv_cache_config.kv_cache_groups
        tokens = self.config.scheduler_config.max_num_batched_tokens
        longest = self.config.model_config.max_model_len
        self.tables = BlockTables(
            block_sizes=[group.block_size for group in groups],
            max_num_reqs=rows,
            max_num_batched_tokens=tokens,
            max_num_blocks_per_group=[
                each.block_table_width(self.config, longest) for each in groups
            ],
            device=self.device,
            sliding_window_reach=[group.sliding_window_reach for group in groups],
        )
        self.buffers = InputBuffers(rows, tokens, self.device)
        ranges = dict[int | None, Any]() if self.limits.mask_kinds else None
        self.state = state = SimpleNamespace(max_model_len=longest, mm_prefix_ranges=ranges)
        state.prepare_attn = partial(default_state.DefaultModelState.prepare_attn, state)
        # The blocks that each row of the tables was sent, and where each row of drafts ended.
        self.sent: dict[int, list[list[int]]] = {}
        self.draft_ends: dict[int | None, int] = {}

    def graph_shape(self, bucket: Bucket | None) -> tuple[int, int, int | None] | None:
        """The rows and tokens of the bucket's graph, and each row's queries if they are fixed."""
        if not bucket:
            return None
        support, levels = self.graph_support, AttentionCGSupport
        if self.model.knobs["mixed_graphs"] and support == levels.ALWAYS.value:
            return min(bucket.tokens, self.limits.max_rows), bucket.tokens, None
        is_plain = self.decode_len == 1 and not self.config.attention_config.use_non_causal
        needed = levels.UNIFORM_SINGLE_TOKEN_DECODE if is_plain else levels.UNIFORM_BATCH
        if self.is_decode(bucket) and support >= needed.value:
            return bucket.rows, bucket.rows * bucket.max_q_len, bucket.max_q_len
        return None

    def capture(self, batch: Batch) -> int | None:
        if not (shape := self.graph_shape(batch.bucket)):
            return None
        rows, self.tokens, q_len = shape
        with set_current_vllm_config(self.config), self.causal_groups():
            self.metadata, self.slots = prepare_inputs_to_capture(
                rows,
                self.tokens,
                self.state,
                self.buffers,
                self.tables,
                self.attn_groups,
                self.kv_cache_config,
                full_cudagraph=True,
                max_query_len=q_len,
            )
        return self.tokens

    def plan(self, batch: Batch) -> None:
        self.is_warming_up = batch.is_capture
        super().plan(batch)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> Tensor:
        result = super().attend(layer, q, out)
        if self.is_warming_up and layer.id == self.layers[-1].id:
            # vLLM captures with new metadata. FlashMLA's keeps the schedule of its first call, so
            # a graph that reused it would not make one for each replay.
            self.is_warming_up = False
            self.capture(self.batch)
        return result

    def causal_groups(self) -> Any:
        """A draft model's runner says which groups are causal. The target's has no such flag."""
        causal = {index: group.layers[0].causal for index, group in enumerate(self.groups)}
        build = partial(default_state.build_attn_metadata, causal=causal)
        return mock.patch.object(default_state, "build_attn_metadata", build)

    def has_drafts(self, row: Row) -> bool:
        return 1 < row.q_len <= self.decode_len and row.kv_len > row.q_len

    def ordered(self, rows: Sequence[Row]) -> list[Row]:
        by_request = {row.request: row for row in rows}
        order = sort_batch_req_ids(
            {row.request: row.q_len for row in rows},
            {row.request: self.has_drafts(row) for row in rows},
            self.decode_len,
        )
        return [by_request[request] for request in order]

    def prepare(self, batch: Batch, rows: Sequence[Row]) -> int:
        for layer in self.layers:
            refuse_other_conventions(layer, batch)
        shape, tokens = self.graph_shape(batch.bucket), sum(row.q_len for row in rows)
        padded = batch.bucket.tokens if batch.bucket else tokens
        padded_rows, self.tokens, q_len = shape or (len(rows), padded, None)
        if q_len and any(row.q_len != q_len for row in rows):
            raise Unsupported("a graph that verifies drafts has rows of unlike lengths")
        self.reads_new_tokens = self.layers[0].latent and any(row.q_len > 1 for row in rows)

        if self.limits.mask_kinds:
            self.state.mm_prefix_ranges = {row.request: mm_prefix_ranges(row) for row in rows}
        self.send_blocks(rows)
        inputs, buffers = self.input_batch(rows, padded_rows), self.buffers
        computed = np.zeros(self.limits.max_rows, dtype=np.int32)
        computed[inputs.idx_mapping_np] = [row.kv_len - row.q_len for row in rows]
        indices, on_device = self.upload(inputs.idx_mapping_np), self.upload(computed, torch.int32)
        starts = inputs.query_start_loc
        prepare_pos_seq_lens(
            indices, starts, on_device, buffers.positions, buffers.seq_lens
        )
        tables = self.tables.gather_block_tables(
            indices, padded_rows, num_computed_tokens=on_device
        )
        slots = self.tables.compute_slot_mappings(indices, starts, inputs.positions, self.tokens)
        self.slots = build_slot_mappings_by_layer(slots, self.kv_cache_config)
        mode = CUDAGraphMode.FULL if shape else CUDAGraphMode.NONE
        with set_current_vllm_config(self.config), self.causal_groups():
            self.metadata = self.state.prepare_attn(
                inputs, mode, tables, slots, self.attn_groups, self.kv_cache_config
            )
        return self.tokens

    def input_batch(self, rows: Sequence[Row], padded_rows: int) -> Any:
        """What attention reads of vLLM's `InputBatch`."""
        q_lens = np.array([row.q_len for row in rows], dtype=np.int32)
        starts = np.pad(q_lens, (1, self.limits.max_rows - len(rows))).cumsum(dtype=np.int32)
        self.buffers.query_start_loc.copy_(torch.from_numpy(starts), non_blocking=True)
        prefills = [row.q_len == row.kv_len or row.q_len > self.decode_len for row in rows]
        # The host does not know yet how many of the last step's drafts were rejected.
        hoped = [
            max(row.kv_len, row.q_len + self.draft_ends.get(row.request, 0) * (not is_prefill))
            for row, is_prefill in zip(rows, prefills, strict=True)
        ]
        self.draft_ends = {row.request: row.kv_len for row in rows if self.has_drafts(row)}
        upper_bounds = torch.tensor(hoped + [0] * (padded_rows - len(rows)), dtype=torch.int32)
        return SimpleNamespace(
            req_ids=[row.request for row in rows],
            num_reqs=len(rows),
            num_reqs_after_padding=padded_rows,
            num_tokens=int(starts[-1]),
            num_tokens_after_padding=self.tokens,
            num_scheduled_tokens=q_lens,
            idx_mapping_np=np.array([self.request_rows[row.request] for row in rows]),
            query_start_loc=self.buffers.query_start_loc[: padded_rows + 1],
            query_start_loc_np=starts[: padded_rows + 1],
            seq_lens=self.buffers.seq_lens[:padded_rows],
            seq_lens_cpu_upper_bound=upper_bounds.clamp(max=self.state.max_model_len),
            positions=self.buffers.positions[: self.tokens],
            is_prefilling_np=np.array(prefills),
            **dict.fromkeys(("max_query_len", "pcp", "dcp_local_seq_lens"), None),
            **dict.fromkeys(("prompt_lens", "fast_prefill"), None),
        )

    def send_blocks(self, rows: Sequence[Row]) -> None:
        """A request that stays is sent only its new blocks."""
        for row in rows:
            index = self.request_rows[row.request]
            blocks = [group.blocks(row.pages, row.kv_len) for group in self.groups]
            pairs = list(zip(self.sent.get(index, blocks), blocks, strict=True))
            grows = row.request in self.staying and all(
                now[: len(old)] == old for old, now in pairs
            )
            new = tuple(now[len(old) if grows else 0 :] for old, now in pairs)
            self.tables.append_block_ids(index, new, overwrite=not grows)
            self.sent[index] = blocks
        self.tables.apply_staged_writes()
        for group, turnover in self.turnovers.items():
            tables = [self.sent[self.request_rows[row.request]][group] for row in rows]
            turnover.step(tables, [row.kv_len - row.q_len for row in rows])

    def forward(self, layer: Layer, q: Tensor, *new_kv: Tensor) -> Tensor:
        module, (k, v) = self.modules[name_of(layer.id)], new_kv or (None, None)
        forward_pass = set_forward_context(
            self.metadata, self.config, self.tokens, slot_mapping=self.slots
        )
        with set_current_vllm_config(self.config), forward_pass, pretend_hopper():
            if not layer.latent:
                return module(q, k, v)  # type: ignore[no-any-return]
            latent, rope = new_kv[0].split(HEAD_DIM, 1)
            shape = (len(q), layer.q_heads * HEAD_DIM)
            q = q.unflatten(1, (layer.q_heads, -1))
            return module(q, latent.repeat(1, COPIES), rope[:, None], shape)  # type: ignore[no-any-return]


# The driver
def batch_inputs(case, step):
    """The tensors that all layers share."""
    ints = partial(torch.tensor, dtype=torch.int32, device=case.device)
    shared = {"q_indptr": ints([0, *accumulate(step.q_lens)])}
    shared |= {"kv_lens": ints(step.kv_lens), "page_tables": tuple(map(ints, step.page_tables))}
    shared["slots"] = tuple(map(ints, step.new_slots))
    return shared


@torch.no_grad()
def main(case, adapter, earlier=()):
    torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN
    generator = torch.Generator(case.device).manual_seed(case.seed)
    prepared = prepare(case, generator)
    layers, pools, knobs = tuple(case.layers), tuple(case.pools), case.knobs
    fields = {"layers": layers, "pools": pools, "knobs": knobs}
    model = Model(dtype=case.dtype, device=case.device, **fields)
    caches = dict(adapter.allocate_caches(model))
    for layer in case.layers:
        pass
    adapter = adapter(model, caches, case.limits)
    for step, drawn, inputs, contents in prepared:
        for layer in case.layers:
            load(case, layer, caches[layer.id], contents[layer.id])
        given = deepcopy(inputs)
        shared = given['batch']
        masks = {}
        rows = []
        for number, (request, kv_len) in enumerate(zip(step.requests, step.kv_lens, strict=True)):
            row = {"request": request, "q_len": step.q_lens[number], "kv_len": kv_len}
            tables = zip(step.page_tables, case.pools, strict=True)
            row["pages"] = tuple(tuple(t[number][: -(-kv_len // p.page_size)]) for t, p in tables)
            row["spans"] = tuple(range(*each) for each in step.row_spans[number])
            rows.append(struct(is_padding=request is None, **row))
        rows = tuple(rows)
        batch = Batch(rows=rows, masks=masks, **shared, **step.host)
        adapter.plan(batch)
        results = forward(case, step, adapter, caches, given)
        torch.cuda.synchronize()
    print("passed")


def prepare(case, generator):
    drawn = {}
    for step in case.steps:
        for layer in case.layers:
            pool = case.pools[layer.pool]
            randn = partial(torch.randn, generator=generator, dtype=case.dtype, device=case.device)
            q = randn(step.tokens, layer.q_heads, layer.head_dim)
            k = randn(pool.pages * pool.page_size, layer.kv_heads, layer.head_dim)  # by slot
            v = randn(pool.pages * pool.page_size, layer.kv_heads, layer.value_dim)
            v = k[..., : layer.value_dim]  # V is the first channels of K
            drawn[layer.id] = q, k, v
        given = {'batch': batch_inputs(case, step)}
        contents = {}  # of the caches, before the step
        for layer in case.layers:
            q, k, v = drawn[layer.id]
            inputs = {"q": q.clone(), "out": q.new_full((*q.shape[:2], layer.value_dim), torch.nan)}
            new_slots = torch.tensor(step.new_slots[layer.pool], device=case.device)
            inputs["k"], inputs["v"] = k[new_slots], v[new_slots]
            given[layer.id] = inputs
            # Until the adapter writes them, the new tokens' slots are wrong.
            new = k.new_tensor([n for n in step.new_slots[layer.pool] if n >= 0], dtype=torch.long)
            contents[layer.id] = [half.index_put((new,), -half[new]) for half in (k, v)]
        yield step, dict(drawn), given, contents


def load(case, layer, cache, contents):
    size = case.pools[layer.pool].page_size
    slots = torch.arange(len(contents[0]), device=case.device)
    dtype = case.dtype
    cache.load(slots // size, slots % size, *(x.to(dtype, copy=True) for x in contents))


def forward(case, step, adapter, caches, given):
    results = {}
    for layer in case.layers:
        inputs = given[layer.id]
        adapter.write(layer, inputs["k"], inputs["v"])
        result = adapter.attend(layer, inputs["q"], inputs["out"])
    return results


if __name__ == "__main__":
    main(CASE, type('triton_mla', (VllmRunner, Runner), {}))
