"""For each fault, a history at its threshold that shows it. The search never sees these."""

from itertools import accumulate
from typing import NamedTuple

from building import eager, layer, pool, replay, row, scenario
from msgspec.structs import replace

from pagefuzz.scenario import Data
from pagefuzz.scenario._geometry import ceil_div, padding_row


class Live(NamedTuple):
    """By default, the request is the row's number and has pages of its own, in order."""

    q_len: int
    kv_len: int
    pages: list | None = None
    request: int | None = None
    mask: str = ""  # lines with spaces between them


class Padding(NamedTuple):
    q_len: int
    kv_len: int


class Graph:
    def __init__(self, *rows, **bucket):
        self.rows, self.bucket = rows, bucket


def history(*steps, page=4, model=None, memory=None, data=None, layers=None, **fields):
    """A step is a list of rows or a Graph. `model` has fields of a layer, `memory` of a pool."""
    memory = {"page_size": page, "scratch_page": 0, **(memory or {})}
    specs = [each for step in steps for each in getattr(step, "rows", step)]
    span = memory.get("pages_per_block", 1)
    room = ceil_div(max(each[1] for each in specs), page * span) * span
    most_rows = max(len(getattr(step, "rows", step)) for step in steps)
    pools = [pool(**{"pages": most_rows * room + 12 * span, **memory})]

    def built(number, spec):
        if isinstance(spec, Padding):
            return padding_row(*spec, pools)
        q_len, kv_len, pages, request, mask = Live(*spec)
        first = 2 * span + number * room
        pages = pages or range(first, first + ceil_div(kv_len, page))
        live = row(number if request is None else request, q_len, kv_len, pages)
        return replace(live, mask=tuple(mask.split()) or None)

    def step_of(step):
        rows = [built(*each) for each in enumerate(getattr(step, "rows", step))]
        return replay(*rows, **step.bucket) if isinstance(step, Graph) else eager(*rows)

    layers = layers or [layer(**model or {})]
    return scenario(
        *map(step_of, steps), layers=layers, pools=pools, data=Data(**data or {}), **fields
    )


def one_row(q_len, kv_len, **fields):
    return history([(q_len, kv_len)], **fields)


def indexing(step, topk=1, **model):
    """Each layer has other logits, so that some have their ties where a fault needs them."""
    model |= {"indexer": True, "topk": topk, "token_scales": "float8_e4m3fn"}
    return history(step, layers=[layer(id, **model) for id in range(8)])


def masked(kv_len, mask):
    return Live(len(mask.split()), kv_len, mask=mask)


def siblings(count):
    """A tree whose nodes all follow the context."""
    return " ".join("0" * node + "1".ljust(count - node, "0") for node in range(count))


def spans_of(*lengths):
    """One after another."""
    ends = [end for end, n in zip(accumulate(lengths), lengths, strict=True) for _ in range(n)]
    return " ".join(("1" * end).ljust(len(ends), "0") for end in ends)


def padded_token(**fields):
    return history(Graph((1, 1), tokens=2, max_q_len=2), **fields)


LATENT = {"head_dim": 192, "v_head_dim": 128}
SINKS = {"sinks": (6.0, 9.0)}
TWO_HEADS = {"q_heads": 2, "kv_heads": 2}
NO_CACHE = layer(kv_heads=0)
TWO_POOLS = scenario(
    eager(row(0, 1, 1, [1], [2])),
    layers=[NO_CACHE, layer(1, pool=1), layer(2)],
    pools=[pool(), pool()],
)
EVICTED_PAGE = {"page": 1, "filler": "negative"}
ABSORBED = {"head_dim": 576, "v_head_dim": 512, "latent": True}
SLOPES = {"alibi": (0.5, 0.0625)}
SCALES = {"k_scale": 0.5, "v_scale": 1.5}
FP8 = {"cache_dtype": "float8_e4m3fn", **SCALES}
READS_PAST_A_LAYER = one_row(1, 1, layers=[layer(), layer(1), layer(2, shares_cache=0)])
SHARED_PAGE = [(1, 2, [1, 2]), (1, 2, [1, 3])]

# A tuple is several scenarios in one process.
_HEAD_SCALES = {"kv_heads": 2, "cache_dtype": "float8_e4m3fn", "head_scales": ((0.5, 2), (1.5, 1))}
_BLOCKS = {"head_dim": 128, "token_scales": "int8_block32"}
_PACKED = {"head_dim": 576, "v_head_dim": 512, "latent": True, "token_scales": "fp8_ds_mla"}
WITNESSES = {
    # public reports
    "rtp-llm-980": history(Graph((2, 2)), Graph((1, 3), tokens=2, max_q_len=2)),
    "trtllm-17643-raises": one_row(1, 1, layers=[NO_CACHE, layer(1)]),
    "trtllm-17643-pool": TWO_POOLS,
    "atom-1412-lengths": history(Graph((1, 2))),
    "atom-1412-table": history(Graph((1, 1)), memory={"pages_per_block": 2}),
    "atom-1412-write": history(Graph((1, 1)), memory={"pages_per_block": 2}),
    "vllm-ascend-5704-log-base": one_row(2, 3, page=1, model=LATENT),
    "vllm-ascend-5704-lse-layout": one_row(2, 3, page=1, model=LATENT),
    "vllm-ascend-5704-empty-chunk": history([(2, 2), (1, 2)], page=1, model=LATENT),
    "trtllm-16714-holes": history([(1, 3, [-1, 1, 2])], model={"window": 2}, **EVICTED_PAGE),
    "trtllm-16714-write": padded_token(),
    "trtllm-16714-window": one_row(1, 2, model={"window": 1}),
    # unowned memory
    "tail-weighted-by-zero": one_row(1, 1, nan_tails=True),
    "last-tile-overread": one_row(1, 319),
    "values-behind-window": history(
        [(1, 2, [-1, 1])], page=1, model={"window": 1}, nan_free_pages=True
    ),
    "prefetch-past-table": one_row(1, 1, spare_context=1, **EVICTED_PAGE),
    "dirty-split-scratch": one_row(1, 1025),
    # stale graph state
    "replay-without-plan": history(Graph((1, 1)), Graph((1, 2))),
    "splits-fixed-at-capture": history(Graph((1, 513))),
    "dirty-workspace": history(Graph((1, 129)), Graph((1, 1, [1], 1))),
    "buckets-share-a-plan": history(Graph((1, 1)), Graph((2, 2, [1], 1)), Graph((1, 2))),
    # head sizes, groups, tiles
    "head-size-72": one_row(1, 2, model={"head_dim": 72}),
    "scale-of-padded-head": one_row(1, 2, model={"head_dim": 96}),
    "group-of-7": one_row(1, 1, model={"q_heads": 14, "kv_heads": 2}),
    "value-heads-at-key-pitch": one_row(1, 1, model=LATENT | TWO_HEADS),
    "packed-group-order": one_row(2, 2, model={"q_heads": 3}),
    "second-query-tile": one_row(129, 129),
    "key-2048": one_row(1, 2049),
    "last-head-loses-tile-edge": one_row(1, 5376),
    "lone-key-in-last-tile": one_row(1, 1025),
    "store-past-output": one_row(31, 31),
    # padding
    "padding-to-page-0": padded_token(memory={"scratch_page": 1}),
    "nan-in-scratch-page": padded_token(page=1, filler="scratch"),
    "old-query-offsets": history(
        Graph((1, 1), (1, 1), (1, 1), tokens=3, max_q_len=3),
        Graph((3, 4), Padding(0, 0), Padding(0, 0)),
    ),
    "last-row-takes-padding-tokens": padded_token(),
    # page tables
    "block-size-as-page-size": one_row(1, 2, page=1, memory={"pages_per_block": 2}),
    "blocks-of-3-pages": one_row(1, 2, page=1, memory={"pages_per_block": 3}),
    "page-size-by-shift": one_row(1, 3, page=3, spare_context=1),
    "freed-page-still-named": history([(1, 1, [1])], [(1, 2, [2])]),
    "contiguous-by-its-ends": history([(1, 8, [1, 2, 3, 11, 5, 6, 7, 8])], page=1),
    "prefix-of-first-two-rows": history(
        [(1, 3, [1, 2, 3]), (1, 3, [1, 2, 4]), (1, 2, [1, 5])], page=1
    ),
    "shared-page-counted-twice": history(
        [(1, 5, [1, 2, 3, 4, 5]), (1, 5, [1, 2, 3, 4, 6])], page=1
    ),
    "draft-runs-off-its-page": history([(2, 2, [1, 3])], page=1),
    # narrow integers
    "page-id-in-15-bits": history([(1, 1, [2**15])], page=1, memory={"pages": 2**15 + 1}),
    "page-offset-in-22-bits": history([(1, 1, [2**16])], memory={"pages": 2**16 + 1}),
    "row-in-8-bits": history([(1, 1)] * 257),
    "grid-of-1024-rows": history([Padding(0, 0)] * 1024 + [(1, 1)]),
    "table-of-4096-pages": one_row(1, 4097, page=1),
    "position-in-16-bits": one_row(1, 65537, page=256),
    "append-of-2048-tokens": one_row(2049, 2049, model={"q_heads": 1}),
    # LSE and merging
    "split-lse-in-base-2": one_row(1, 513),
    "two-empty-sides": one_row(65, 65, model={"window": 1}),
    "empty-row-lse": history([Padding(0, 0), (1, 1)]),
    "square-lse-transposed": one_row(2, 2),
    "partial-lse-in-bfloat16": one_row(1, 1025, data={"logit_shift": 12_000.0}),
    # masks
    "key-past-query-tile": one_row(65, 65),
    "two-queries-as-decode": one_row(2, 2),
    "mask-of-first-row": history([(2, 2), (2, 3)]),
    "non-causal-stops-at-tile": one_row(33, 33, model={"causal": False}),
    # dropped options
    "scale-lost-in-decode-graph": history(Graph((1, 2)), model={"scale": 1.0}),
    "softcap-lost-with-window": one_row(1, 2, model={"window": 1, "softcap": 1.0}),
    "sinks-lost-in-mixed-batch": history([(1, 1), (2, 2)], model=SINKS),
    "window-lost-in-long-decode": one_row(1, 4097, model={"window": 8}),
    "softcap-scales-q-in-place": one_row(2, 2, model={"softcap": 30.0}),
    # split-KV
    "lost-remainder": one_row(1, 4097),
    "hidden-split-weighs-1": one_row(2, 257, data={"logit_shift": -20.0}),
    "ninth-split-stride-0": one_row(1, 8193),
    "splits-overlap-by-one": one_row(1, 16385),
    "uneven-split-edge": one_row(1, 3002),
    "sink-in-every-split": one_row(1, 513, model=SINKS),
    # windows
    "window-starts-in-last-slot": one_row(1, 16, page=16, model={"window": 1}),
    "wide-window-one-too-many": one_row(2, 257, model={"window": 256}),
    "pages-skipped-by-last-query": one_row(2, 2, page=1, model={"window": 1}),
    # empty rows
    "stops-at-empty-row": history([Padding(0, 0), (1, 1)]),
    "negative-context": history([(2, 2), Padding(1, 0)]),
    "lengths-clamped-in-place": history([(1, 1), Padding(1, 0)]),
    "decode-by-token-count": history([(2, 2), Padding(0, 0)]),
    # extreme logits
    "finite-mask-value": one_row(2, 2, data={"logit_shift": -70_000.0}),
    "running-max-starts-finite": one_row(1, 1, data={"logit_shift": -12_000.0}),
    "softcap-overflows": one_row(1, 1, model={"softcap": 1.0}, data={"logit_shift": 120.0}),
    "sum-overflows-float16": one_row(1, 4096, data={"value_scale": 4096.0}),
    # strides
    "decode-q-taken-as-dense": history([(1, 2), (1, 2)], fused_qkv=True),
    "new-v-taken-as-dense": one_row(2, 2, fused_qkv=True),
    "interleaved-v-stride": one_row(1, 1, memory={"storage": "interleaved"}),
    "layout-told-from-shape": one_row(1, 1, page=2, model=TWO_HEADS, memory={"layout": "HND"}),
    # state from an earlier call
    "scale-cached-by-shape": one_row(1, 2, layers=[layer(), layer(1, scale=1.0)]),
    "scale-cached-by-process": (one_row(1, 2), one_row(1, 2, model={"scale": 1.0})),
    "table-cached-by-lengths": history([(1, 1)], [(1, 1, [1], 1)]),
    "rejected-draft-kept": history([(1, 1)], [(1, 1)]),
    # per-layer layouts
    "window-of-first-layer": one_row(1, 2, layers=[layer(window=1), layer(1)]),
    "group-of-first-layer": one_row(1, 1, layers=[layer(), layer(1, **TWO_HEADS)]),
    "layer-id-as-index": one_row(1, 1, layers=[layer(1), layer(2)]),
    # MLA
    "latent-scale-of-cache-width": one_row(1, 2, model=ABSORBED | {"scale": 192**-0.5}),
    "latent-rope-lost-past-64-heads": one_row(1, 2, model=ABSORBED | {"q_heads": 65}),
    "latent-values-from-the-end": one_row(2, 2, model=ABSORBED),
    "qk-192-rope-lost-in-context": one_row(2, 3, model=LATENT),
    # selections and right edges
    "selection-ends-at-first-hole": one_row(6, 6, model={"topk": 8}),
    "hole-reads-position-0": one_row(1, 2, layers=[layer(id=50, topk=2)]),
    "drafts-share-a-selection": one_row(2, 2, model={"topk": 2}),
    "selection-in-whole-tiles": one_row(4, 100, model={"topk": 100}),
    "right-edge-of-0-is-off": one_row(2, 2, model={"causal": False, "window_right": 0}),
    "right-edge-cut-to-window": one_row(
        3, 3, model={"causal": False, "window": 2, "window_right": 2}
    ),
    # indexers
    "indexer-drafts-share-weights": indexing([(2, 2)]),
    "indexer-sums-32-heads": indexing([(1, 1)], q_heads=64),
    "indexer-scale-of-small-page": indexing([(1, 2)]),
    "topk-ranks-24-bits": indexing([(2, 2)]),
    "topk-bin-of-256": indexing([(1, 257)], topk=256),
    "topk-drafts-see-the-row": indexing(Graph((2, 2)), topk=2),
    "slots-of-uniform-rows": indexing([(1, 1), (2, 2)]),
    "slots-for-late-holes": indexing([(1, 1)], topk=129),
    # token scales
    "token-scales-of-head-0": one_row(
        1, 1, model={"token_scales": "int8", "q_heads": 8, "kv_heads": 8}
    ),
    "token-scales-by-page": one_row(
        1, 2, model={"token_scales": "int8", "q_heads": 8, "kv_heads": 8}
    ),
    "token-scales-as-exponents": one_row(1, 1, model={"token_scales": "int8"}),
    "int8-write-truncates": one_row(1, 1, model={"token_scales": "int8"}, off_grid=True),
    "token-scale-stale-in-decode": one_row(1, 1, model={"token_scales": "int8"}),
    # head scales, blocks, 4 bits
    "head-scales-of-head-0-in-decode": one_row(1, 1, model=_HEAD_SCALES),
    "head-scales-written-as-one": one_row(1, 1, model=_HEAD_SCALES),
    "block-scales-of-block-0": one_row(1, 1, model=_BLOCKS),
    "block-scales-in-bfloat16": one_row(1, 1, model=_BLOCKS, dtype="float32"),
    "packed-rope-written-as-fp8": one_row(1, 1, model=_PACKED),
    "packed-scales-by-page": one_row(1, 2, model=_PACKED),
    "int4-high-nibble-first": one_row(1, 1, model={"token_scales": "int4"}),
    "int4-read-as-symmetric": one_row(1, 1, model={"token_scales": "int4"}),
    # rotary embeddings
    "rotary-from-chunk-start": one_row(2, 3, model={"rotary": "neox"}),
    "rotary-style-of-first-layer": one_row(
        1, 2, layers=[layer(), layer(id=1, rotary="interleaved")]
    ),
    "rotary-positions-not-refreshed": history(Graph((1, 2)), model={"rotary": "neox"}),
    # context parallelism
    "rank-lengths-round-down": one_row(1, 3, model={"cp_size": 2}),
    "empty-rank-has-lse-0": one_row(1, 1, model={"cp_size": 2}),
    "ranks-merged-in-base-2": one_row(1, 2, model={"cp_size": 2}),
    # trees and custom masks
    "tree-window-by-index": history([masked(3, siblings(2))], model={"window": 2}),
    "tree-in-32-bits": history([masked(33, siblings(33))]),
    "tree-cached-by-shape": history([masked(2, siblings(2))], [masked(3, "10 11")]),
    "tree-rejects-still-seen": history([masked(2, siblings(2))], [(1, 1)]),
    "packed-mask-offset-in-bits": history([masked(1, "1"), (1, 2)]),
    "custom-mask-skips-later-tiles": history([masked(17, " ".join(["1" * 17] * 17))]),
    # spans
    "touching-spans-merge": history([masked(4, spans_of(2, 2))]),
    "only-4-spans": history([masked(10, spans_of(2, 2, 2, 2, 2))]),
    "span-cut-by-window": history([masked(3, spans_of(3))], model={"window": 2}),
    # ALiBi
    "alibi-slope-by-kv-head": one_row(1, 2, model=SLOPES),
    "alibi-from-chunk-start": one_row(17, 18, model=SLOPES),
    # FP8
    "fp8-v-scale-lost-in-splits": one_row(1, 513, model=FP8),
    "fp8-k-scale-twice-with-softcap": one_row(1, 2, model=FP8 | {"softcap": 30.0}),
    "fp8-scales-swapped-in-hnd-write": one_row(1, 1, model=FP8, memory={"layout": "HND"}),
    "fp8-e5m2-as-e4m3-in-graphs": history(Graph((1, 1)), model={"cache_dtype": "float8_e5m2"}),
    "fnuz-saturates-at-448": one_row(
        1, 1, model={"cache_dtype": "float8_e4m3fnuz", "k_scale": 3 / 1024}, off_grid=True
    ),
    "fp8-scales-on-16-bit-cache": one_row(1, 1, model=SCALES),
    # shared caches
    "shared-cache-of-nearest-layer": READS_PAST_A_LAYER,
    "shared-cache-written-twice": READS_PAST_A_LAYER,
    # cascade
    "cascade-prefix-has-no-window": history(
        SHARED_PAGE, page=1, layers=[layer(), layer(1, window=1)]
    ),
    "cascade-sink-at-both-levels": history(SHARED_PAGE, page=1, model=SINKS),
    # hangs
    "keyless-tile-hangs": history([(1, 1), Padding(2, 0)]),
}
