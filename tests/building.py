"""Short ways to write a scenario out by hand."""

from pagefuzz.scenario import Bucket, Layer, Pool, Row, Scenario, Step
from pagefuzz.scenario._validate import validate


def layer(id=0, q_heads=2, kv_heads=1, head_dim=16, **fields):
    fields.setdefault("scale", head_dim**-0.5)
    return Layer(id=id, q_heads=q_heads, kv_heads=kv_heads, head_dim=head_dim, **fields)


def pool(page_size=4, pages=12, **fields):
    return Pool(page_size=page_size, pages=pages, **fields)


def row(request, q_len, kv_len, *pages):
    """`pages` holds one list a pool."""
    return Row(request=request, q_len=q_len, kv_len=kv_len, pages=tuple(map(tuple, pages)))


def eager(*rows):
    return Step(rows=rows)


def replay(*rows, tokens=None, max_q_len=None):
    bucket = Bucket(
        rows=len(rows),
        tokens=tokens or sum(each.q_len for each in rows),
        max_q_len=max_q_len or max(each.q_len for each in rows),
    )
    return Step(rows=rows, bucket=bucket)


def scenario(*steps, layers=None, pools=None, dtype="float16", **fields):
    layers, pools = tuple(layers or [layer()]), tuple(pools or [pool()])
    built = Scenario(dtype=dtype, layers=layers, pools=pools, steps=steps, **fields)
    validate(built)
    return built
