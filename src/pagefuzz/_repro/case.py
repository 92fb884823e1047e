"""A scenario as the literals that the script's driver reads."""

import base64
import lzma
from collections.abc import Collection, Iterator

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._data.tokens import NAN, Ints
from pagefuzz._harness.caches import GuardedCache
from pagefuzz._harness.staging import Stage, Staged
from pagefuzz._repro.aims import Aims
from pagefuzz._repro.literals import Call, Code
from pagefuzz.scenario import Bucket, Layer, Scenario, Supports
from pagefuzz.scenario._geometry import cache_scales

_CPU = torch.device("cpu")
_LAYER_FIELDS = ("id", "pool", "q_heads", "kv_heads", "group", "head_dim", "value_dim", "scale")
_LAYER_OPTIONS = (
    *("v_head_dim", "window", "causal", "softcap", "sinks", "alibi"),
    *("cache_dtype", "k_scale", "v_scale", "latent", "shares_cache"),
)
_POOL_OPTIONS = ("scratch_page", "layout", "storage", "pages_per_block")


class Case:
    """Fields that neither the driver nor the adapter reads are left out: see `wanted`."""

    def __init__(self, scenario: Scenario, supports: Supports) -> None:
        self.scenario, self.supports = scenario, supports
        self.inputs = Inputs(scenario, _CPU)
        self.stage = Stage(self.inputs, _CPU)

    def literal(self, flags: Collection[str], wanted: Collection[str], aims: Aims) -> Call:
        scenario, stage = self.scenario, self.stage
        knobs = {k: scenario.knobs.get(k, values[0]) for k, values in self.supports.knobs.items()}
        limits = {
            "max_rows": stage.capacity.rows,
            "max_tokens": stage.capacity.tokens,
            "max_kv_len": stage.limit,
            "buckets": Code(
                f"({''.join(f'{_bucket(b).source}, ' for b in stage.captures).strip()})"
            ),
        }
        pools = [
            _struct(pool, ("pages", "page_size"), _POOL_OPTIONS, wanted) for pool in scenario.pools
        ]
        layers = [(layer, self._layer(layer, flags, wanted)) for layer in scenario.layers]
        steps = [self._step(staged, None, flags, {}) for staged in stage.captures.values()]
        steps += [self._step(staged, n, flags, aims) for n, staged in enumerate(stage.steps)]
        optional = {
            "cacheless": ("cacheless", [each for layer, each in layers if not layer.kv_heads]),
            "knobs": ("knobs", knobs),
            "limits": ("class", Call("struct", dict(limits))),
            "fused_qkv": ("fused", scenario.fused_qkv),
            "overlap": ("lag", scenario.overlap),
            "nan_padding": ("nan_padding", scenario.nan_free_pages),
            "capacity": ("shared", self._capacity() if scenario.shared_buffers else None),
        }
        fields: dict[str, object] = {
            "dtype": Code(f"torch.{scenario.dtype}"),
            **{name: value for name, (flag, value) in optional.items() if flag in flags},
            "pools": pools,
            "layers": [each for layer, each in layers if layer.kv_heads],
            "steps": steps,
        }
        if "exact" in flags:
            fields["tensors"] = self._packed("appends" in flags)
        return Call("struct", fields)

    def _layer(self, layer: Layer, flags: Collection[str], wanted: Collection[str]) -> Call:
        if "class" not in flags:
            # A function is not shown the scales that a 16-bit cache ignores.
            k_scale, v_scale = cache_scales(layer)
            layer = replace(layer, k_scale=k_scale, v_scale=v_scale)
        named = [name for name in _LAYER_FIELDS if layer.kv_heads or name != "group"]
        described = _struct(layer, named, _LAYER_OPTIONS, wanted)
        if "shifted" in flags and layer.kv_heads:
            k = self.inputs.vectors[layer.id].anchor
            q = float(self.inputs.calls[0][layer.id].q[0, 0, 0])
            described.fields["anchor"] = Call("struct", {"q": q, "k": k}) if k else None
        if "strided" in flags and layer.kv_heads:
            pool = self.scenario.pools[layer.pool]
            cache = GuardedCache(self.inputs.vectors[layer.id], pool, torch.device("meta"))
            described.fields["memory"] = cache.memory.numel()
            for name, half in zip("kv", cache.actual, strict=True):
                described.fields[f"{name}_strides"] = half.stride()
                described.fields[f"{name}_offset"] = half.storage_offset()
        return described

    def _step(self, staged: Staged, number: int | None, flags: Collection[str], aims: Aims) -> Call:
        """A capture has no number: it comes before the first step."""
        batch, pools = staged.batch, range(len(self.scenario.pools))

        def by_pool(name: str) -> list[object]:
            return [staged.image.metadata[f"{name}[{pool}]"].tolist() for pool in pools]

        owner = f"step {number}"
        if batch.bucket:
            owner = f"graph {list(self.stage.captures).index(batch.bucket)}"
        loads = [self.loaded_slots(number, pool, flags)[1].tolist() for pool in pools]
        masks = {index: row.mask for index, row in enumerate(batch.rows) if row.mask}
        optional = {
            "bucket": ("graphs", batch.bucket and _bucket(batch.bucket)),
            "buffers": ("buffers", "shared" if self.scenario.shared_buffers else owner),
            "requests": ("requests", [row.request for row in batch.rows]),
            "max_q_len": ("max_q_len", batch.max_q_len),
            "max_kv_len": ("max_kv_len", batch.max_kv_len),
            "masks": ("masks", masks if batch.masks else None),
            "new_slots": ("appends", by_pool("slots")),
            "loaded_slots": ("loads", loads),
            "nan_slots": ("nans", [self._nan_spans(number, pool) for pool in pools]),
            "aims": ("aims", aims.get(number, {})),
        }
        fields: dict[str, object] = {
            "q_lens": [row.q_len for row in batch.rows],
            "kv_lens": [row.kv_len for row in batch.rows],
            "page_tables": by_pool("page_tables"),
            **{name: value for name, (flag, value) in optional.items() if flag in flags},
        }
        return Call("struct", fields)

    def loaded_slots(
        self, number: int | None, pool: int, flags: Collection[str]
    ) -> tuple[Ints, Ints]:
        """(tokens, slots) that get new values before a step, apart from those that it appends."""
        timeline = self.inputs.timelines[pool]
        if number is None:
            return timeline.slots[:0], timeline.slots[:0]
        state = timeline.steps[number]
        before = timeline.steps[number - 1].contents if number else timeline.initial
        held = before.copy()
        held[state.loaded_cells] = timeline.tokens[state.loaded]
        held = held if "appends" in flags else state.contents
        changed = held != before
        if "exact" in flags:
            changed |= not number
        else:
            # Random values that no row has used yet will serve as any token.
            changed &= (number > 0) & ((before >= 0) | (before == NAN))
        changed &= held != NAN
        return held[changed], timeline.slots[changed]

    def _nan_spans(self, number: int | None, pool: int) -> list[tuple[int, int]]:
        if number is None:
            return []
        timeline = self.inputs.timelines[pool]
        state = timeline.steps[number]
        if number or not self.scenario.nan_free_pages:
            return _spans(timeline.slots[state.loaded_cells[timeline.tokens[state.loaded] == NAN]])
        size = timeline.pool.pages * timeline.pool.page_size
        edges = [
            0,
            *(edge for span in _spans(timeline.slots[state.contents != NAN]) for edge in span),
            size,
        ]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def _capacity(self) -> int:
        """A size that holds any one tensor of any step, a fused QKV included."""
        sizes = []
        for staged in self.stage.steps:
            sizes += [tensor.numel() for tensor in staged.image.metadata.values()]
            for q, k, v, out in staged.image.layers.values():
                sizes += [q.numel() + k.numel() + v.numel(), out.numel()]
        return max(sizes)

    def exact_elements(self) -> int:
        tokens = sum(staged.shape.tokens for staged in self.stage.steps)
        return sum(
            (len(self.inputs.timelines[layer.pool].slots) * layer.kv_heads + tokens * layer.q_heads)
            * (layer.head_dim + layer.value_dim)
            for layer in self.inputs.layers
        )

    def _packed(self, appends: bool) -> Code:
        data = b"".join(
            tensor.contiguous().view(torch.int16).numpy().tobytes()
            for tensor in self._tensors_in_order(appends)
        )
        text = base64.b85encode(lzma.compress(data, preset=1)).decode()
        lines = (f"        {text[at : at + 88]!r}\n" for at in range(0, len(text), 88))
        return Code(f"(\n{''.join(lines)}    )")

    def _tensors_in_order(self, appends: bool) -> Iterator[Tensor]:
        flags = {"exact", "appends"} if appends else {"exact"}
        captures = [(None, staged) for staged in self.stage.captures.values()]
        for number, staged in [*captures, *enumerate(self.stage.steps)]:
            for layer in self.inputs.layers:
                vectors, given = self.inputs.vectors[layer.id], staged.image.layers[layer.id]
                tokens, _ = self.loaded_slots(number, layer.pool, flags)
                yield from (vectors.keys(tokens), vectors.values(tokens))
                yield from (given.k, given.v, given.q) if appends else (given.q,)


def _struct(
    record: object, always: Collection[str], optional: Collection[str], wanted: Collection[str]
) -> Call:
    names = [*always, *(name for name in optional if name in wanted)]
    return Call("struct", {name: getattr(record, name) for name in names})


def bucket_name(bucket: Bucket) -> str:
    return f"BUCKET_{bucket.rows}_{bucket.tokens}_{bucket.max_q_len}"


def _bucket(bucket: Bucket) -> Code:
    return Code(bucket_name(bucket))


def _spans(slots: Ints) -> list[tuple[int, int]]:
    runs = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
