"""One eager step of one layer, as a few values that can be changed one at a time."""

from itertools import islice
from typing import NamedTuple, Self

from msgspec.structs import replace

from pagefuzz.scenario import Data, Layer, Pool, Row, Scenario, Step, Supports
from pagefuzz.scenario._features import Feature
from pagefuzz.scenario._geometry import ceil_div, padding_row
from pagefuzz.scenario._logits import within_logits
from pagefuzz.scenario._simple import one_step, usual_heads
from pagefuzz.scenario._types import CacheDType, DType, Layout, Storage

# (q_len, kv_len) of each row
Lengths = tuple[tuple[int, int], ...]


class Plain(NamedTuple):
    dtype: DType
    head_dim: int
    group: int
    page_size: int
    layout: Layout
    storage: Storage
    kv_heads: int = 1
    lengths: Lengths = ((1, 5),)
    padding: Lengths = ()
    pages_reversed: bool = False
    fused_qkv: bool = False
    scale_factor: float = 1.0
    # An option that is on, and the number of its example.
    option: tuple[Feature, int] | None = None
    v_head_dim: int | None = None
    latent: bool = False
    cache_dtype: CacheDType | None = None
    cache_scale: float = 1.0
    mask: tuple[str, ...] | None = None  # of row 0
    max_logit: float | None = None

    @classmethod
    def within(cls, supports: Supports) -> Self:
        simplest = one_step(supports)
        layer, pool = simplest.layers[0], simplest.pools[0]
        sizes = (layer.head_dim, layer.group, pool.page_size)
        plain = cls(simplest.dtype, *sizes, pool.layout, pool.storage)
        return plain._replace(
            kv_heads=layer.kv_heads,
            v_head_dim=layer.v_head_dim,
            latent=layer.latent,
            max_logit=supports.max_logit,
        )

    def with_heads(self, supports: Supports, kv_heads: int, group: int) -> Self:
        """Or with the nearest counts that the backend takes."""
        kv_heads, group = usual_heads(supports, kv_heads, group)
        return self._replace(kv_heads=kv_heads, group=group)

    def scenario(self) -> Scenario:
        counts = [ceil_div(kv_len, self.page_size) for _, kv_len in self.lengths]
        # A spare page at the end turns a small overrun into a wrong answer, which says more.
        pool = Pool(
            page_size=self.page_size,
            pages=sum(counts) + 2,
            layout=self.layout,
            storage=self.storage,
        )
        pages = iter(sorted(range(1, sum(counts) + 1), reverse=self.pages_reversed))
        rows = [
            Row(request=index, q_len=q_len, kv_len=kv_len, pages=(tuple(islice(pages, count)),))
            for index, ((q_len, kv_len), count) in enumerate(zip(self.lengths, counts, strict=True))
        ]
        rows += [padding_row(q_len, kv_len, [pool]) for q_len, kv_len in self.padding]
        rows[0] = replace(rows[0], mask=self.mask)
        kv_heads = 1 if self.latent else self.kv_heads
        q_heads = kv_heads * self.group
        layer = Layer(
            id=0,
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=self.head_dim,
            scale=self.head_dim**-0.5 * self.scale_factor,
            v_head_dim=self.v_head_dim,
            latent=self.latent,
            cache_dtype=self.cache_dtype,
            k_scale=self.cache_scale,
            v_scale=self.cache_scale,
        )
        if self.option:
            option, number = self.option
            layer = replace(layer, **{option.field: option.example(q_heads, number)})
        scenario = Scenario(
            dtype=self.dtype,
            layers=(layer,),
            pools=(pool,),
            steps=(Step(rows=tuple(rows)),),
            # In so short a context every key weighs enough to show, and none needs aiming at.
            data=Data(queries="plain"),
            fused_qkv=self.fused_qkv,
        )
        return within_logits(scenario, self.max_logit)
