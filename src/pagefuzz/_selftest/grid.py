"""The baseline's cases, in the style of the libraries' own tests.

Each is one eager step of equally long rows, with pages in order.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from pagefuzz.scenario import Scenario, Step, Supports
from pagefuzz.scenario._features import OPTIONS, Feature
from pagefuzz.scenario._simple import one_step, plain_layer
from pagefuzz.scenario._types import OCP_FP8, SERVED_DTYPES

_ROWS = 2
# (q_len, kv_len): decode, verify, a whole prompt, and chunks of one.
_LENGTHS = ((1, 54), (1, 339), (1, 2048), (1, 8192), (3, 799), (17, 97), (128, 128), (200, 512))
_PAGE_SIZES = (1, 16, 64)
_GROUPS = (1, 4)
_KV_HEADS = 2
_HEAD_DIMS = (64, 128)
_PLAIN = plain_layer(128, 2, _KV_HEADS)
_ODD_SHAPES: tuple[dict[str, Any], ...] = (
    {"scale": 0.05},
    {"head_dim": 192, "v_head_dim": 128, "scale": 192**-0.5},
)
_CACHES: tuple[dict[str, Any], ...] = (
    *({"cache_dtype": dtype, "k_scale": 0.5, "v_scale": 0.5} for dtype in OCP_FP8),
    {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
    | {"scale": 192**-0.5},
)


def grid() -> list[Scenario]:
    return [*_shapes(), *_options(), *_caches_and_masks()]


def _example(option: Feature) -> Any:
    """The table's last, which is of a size that servers use. Per head, no two are alike."""
    value = option.examples[-1]
    return tuple(value / 2**head for head in range(_PLAIN.q_heads)) if option.per_head else value


def _shapes() -> Iterator[Scenario]:
    for lengths, size, group, dim, dtype in product(
        _LENGTHS, _PAGE_SIZES, _GROUPS, _HEAD_DIMS, SERVED_DTYPES
    ):
        layer = plain_layer(dim, group, _KV_HEADS)
        yield one_step(Supports(), [lengths] * _ROWS, layer=layer, dtype=dtype, page_size=size)


def _options() -> Iterator[Scenario]:
    """One at a time, as such tests have a function for each."""
    changes = [*(each.setting(_example(each)) for each in OPTIONS), *_ODD_SHAPES, {}]
    for lengths, size, options in product(_LENGTHS, _PAGE_SIZES[:2], changes):
        layer = replace(_PLAIN, **options)
        supports = Supports(layouts=["NHD" if options else "HND"])
        yield one_step(supports, [lengths] * _ROWS, layer=layer, dtype="bfloat16", page_size=size)


def _caches_and_masks() -> Iterator[Scenario]:
    """FP8 and latent caches, then a binary tree of drafts."""
    shorter = [lengths for lengths in _LENGTHS if lengths[1] <= 2048]
    for lengths, options in product(shorter, (*_CACHES, {})):
        layer = replace(_PLAIN, **options)
        scenario = one_step(Supports(), [lengths] * _ROWS, layer=layer, dtype="bfloat16")
        if options:
            yield scenario
        elif lengths[0] > 1:
            rows = (replace(row, mask=_binary_tree(row.q_len)) for row in scenario.steps[0].rows)
            yield replace(scenario, steps=(Step(rows=tuple(rows)),))


def _binary_tree(size: int) -> tuple[str, ...]:
    mask = ["1".ljust(size, "0")]
    for node in range(1, size):
        mask.append(mask[(node - 1) // 2][:node] + "1".ljust(size - node, "0"))
    return tuple(mask)
