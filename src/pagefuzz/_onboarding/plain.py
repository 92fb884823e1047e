"""Plain cases: one step of one layer, as a dict whose values can be changed one at a time."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from pagefuzz.scenario import Bucket, Data, Layer, Pool, Row, Scenario, Step, Supports
from pagefuzz.scenario._features import LAYER_OPTIONS, PER_HEAD, Feature
from pagefuzz.scenario._geometry import ceil_div, padding_row, query_tokens
from pagefuzz.scenario._indexer import INDEXER_FIELDS, as_indexer
from pagefuzz.scenario._logits import within_logits
from pagefuzz.scenario._simple import plain_layer, preferred, usual_head_sizes, usual_heads

# Arguments of `scenario_of`.
Case = dict[str, Any]
# (q_len, kv_len) of each row
Lengths = tuple[tuple[int, int], ...]


class Limit(NamedTuple):
    unit: str
    # Sizes from the least to about the most that a search draws.
    ladder: tuple[int, ...]
    cases: Callable[[int], list[Case]]


# By field of `Supports`.
LIMITS = {
    "max_rows": Limit("rows", (1, 2, 8, 64, 1100), lambda n: [{"lengths": ((1, 5),) * n}]),
    "max_kv_len": Limit(
        "keys in a row", (8, 64, 512, 4096, 2**17), lambda n: [{"lengths": ((1, n),)}]
    ),
    "max_q_len": Limit(
        "queries in a row",
        (1, 2, 8, 64, 1024),
        lambda n: [{"lengths": ((n, n + 4),)}, {"lengths": ((n, n + 70), (n, n))}],
    ),
}
UNLIKE_Q_LENS: list[Case] = [{"lengths": ((1, 5), (2, 7))}, {"lengths": ((3, 70), (1, 3))}]
NAMED_AXES = ("dtype", "layout", "storage")
EXAMPLES: dict[Feature, list[Case]] = {
    each: [*map(each.setting, each.examples)] for each in LAYER_OPTIONS
}


def plain_case(supports: Supports, kv_heads: int = 1, group: int = 1) -> Case:
    """The plainest that the backend takes, with the head counts nearest to those given."""
    kv_heads, group = usual_heads(supports, kv_heads, group)
    layer = as_indexer(plain_layer(1), supports)
    return {
        **{field: getattr(layer, field) for field in INDEXER_FIELDS if layer.indexer},
        **{axis: next(iter(getattr(supports, f"{axis}s"))) for axis in NAMED_AXES},
        **usual_head_sizes(supports)._asdict(),
        "kv_heads": kv_heads,
        "group": group,
        "page_size": preferred(supports.page_sizes, 16),
        "lengths": ((1, 5),),
        "max_logit": supports.max_logit,
        # In so short a context every key weighs enough to show, and none needs aiming at.
        "data": Data(queries="plain"),
    }


def scenario_of(
    *,
    lengths: Lengths,
    group: int,
    max_logit: float | None,
    padding: Lengths = (),
    padding_first: bool = False,
    mask: tuple[str, ...] | None = None,
    pages_reversed: bool = False,
    scale_factor: float = 1.0,
    shared_cache: bool = False,
    spare_tokens: int | None = None,
    **fields: Any,
) -> Scenario:
    """`fields` are the layer's, the pool's and the scenario's own; per head, one head's value.

    `mask` is the first request's. With `spare_tokens`, the step replays a graph.
    """

    def take(record: type[Layer | Pool]) -> dict[str, Any]:
        return {name: fields.pop(name) for name in record.__struct_fields__ if name in fields}

    own = take(Layer)
    own["kv_heads"] = 1 if own["latent"] else own["kv_heads"]
    q_heads, scale = own["kv_heads"] * group, own["head_dim"] ** -0.5 * scale_factor
    own |= {name: (own[name],) * q_heads for name in PER_HEAD if name in own}
    layer = Layer(id=0, q_heads=q_heads, scale=scale, **own)
    layers = (layer, replace(layer, id=1, shares_cache=0)) if shared_cache else (layer,)

    fields["page_size"] *= layer.cp_size or 1
    counts = [ceil_div(kv_len, fields["page_size"]) for _, kv_len in lengths]
    # A pool of a given size is used to its end. In any other, a spare last page turns a small
    # overrun into a wrong answer, which says more.
    end = fields.get("pages", sum(counts) + 1)
    pool = Pool(**{"pages": end + 1} | take(Pool))
    pages = iter(sorted(range(end - sum(counts), end), reverse=pages_reversed))
    rows = [
        Row(request=index, q_len=q_len, kv_len=kv_len, pages=(tuple(islice(pages, count)),))
        for index, ((q_len, kv_len), count) in enumerate(zip(lengths, counts, strict=True))
    ]
    rows[0] = replace(rows[0], mask=mask)
    dummies = [padding_row(q_len, kv_len, [pool]) for q_len, kv_len in padding]
    step = Step(rows=(*dummies, *rows) if padding_first else (*rows, *dummies))
    if spare_tokens is not None:
        count, tokens = len(step.rows), query_tokens(step.rows) + spare_tokens
        longest = max(ceil_div(tokens, count), *(row.q_len for row in step.rows))
        step = replace(step, bucket=Bucket(rows=count, tokens=tokens, max_q_len=longest))
    return within_logits(Scenario(layers=layers, pools=(pool,), steps=(step,), **fields), max_logit)
