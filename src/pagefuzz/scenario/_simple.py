"""The plainest scenario that a backend takes: for warm-ups, probes and first checks."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from msgspec.structs import replace

from pagefuzz.scenario._geometry import ceil_div
from pagefuzz.scenario._indexer import as_indexer
from pagefuzz.scenario._logits import within_logits
from pagefuzz.scenario._supports import Supports, admits, head_counts
from pagefuzz.scenario._types import DType, Layer, Layout, Pool, Row, Scenario, Step, Storage


def preferred(sizes: Collection[int] | None, *favourites: int) -> int:
    """`Supports` keeps sizes in rising order, so the fallback is the smallest."""
    return next((size for size in favourites if admits(sizes, size)), 0) or next(iter(sizes or ()))


class HeadSizes(NamedTuple):
    head_dim: int
    v_head_dim: int | None = None
    latent: bool = False


def unequal_head_sizes(supports: Supports) -> list[HeadSizes]:
    pairs = [HeadSizes(*pair) for pair in supports.head_dim_pairs]
    return pairs + [HeadSizes(*pair, latent=True) for pair in supports.latent_dims]


def usual_head_sizes(supports: Supports) -> HeadSizes:
    if supports.head_dims == ():
        return unequal_head_sizes(supports)[0]
    return HeadSizes(preferred(supports.head_dims, 64, 128))


def usual_heads(supports: Supports, kv_heads: int = 1, group: int = 1) -> tuple[int, int]:
    """The (kv_heads, group) that the backend takes and that is nearest to those given."""
    return min(head_counts(supports), key=lambda c: (abs(c[0] - kv_heads), abs(c[1] - group)))


def plain_layer(head_dim: int, group: int = 1, kv_heads: int = 1) -> Layer:
    return Layer(
        id=0, q_heads=kv_heads * group, kv_heads=kv_heads, head_dim=head_dim, scale=head_dim**-0.5
    )


def one_step(
    supports: Supports,
    lengths: Sequence[tuple[int, int]] = ((1, 5),),
    *,
    layer: Layer | None = None,
    dtype: DType | None = None,
    page_size: int | None = None,
) -> Scenario:
    """One eager step of (q_len, kv_len) rows, with pages in order."""
    ranks = (layer and layer.cp_size) or 1
    page_size = page_size or preferred(supports.page_sizes, 16) * ranks
    rows, next_page = [], 1
    for request, (q_len, kv_len) in enumerate(lengths):
        pages = tuple(range(next_page, next_page + ceil_div(kv_len, page_size)))
        rows.append(Row(request=request, q_len=q_len, kv_len=kv_len, pages=(pages,)))
        next_page += len(pages)
    pool = Pool(
        page_size=page_size,
        pages=next_page,
        layout=cast(Layout, next(iter(supports.layouts))),
        storage=cast(Storage, next(iter(supports.storages))),
    )
    if layer is None:
        sizes, (kv_heads, group) = usual_head_sizes(supports), usual_heads(supports)
        layer = replace(plain_layer(sizes.head_dim, group, kv_heads), **sizes._asdict())
    scenario = Scenario(
        dtype=dtype or cast(DType, next(iter(supports.dtypes))),
        layers=(as_indexer(layer, supports),),
        pools=(pool,),
        steps=(Step(rows=tuple(rows)),),
    )
    return within_logits(scenario, supports.max_logit)
