"""The optional features of attention, each declared once.

Code that treats features alike goes through these rows. What a feature computes is in the oracle.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, get_args

from pagefuzz.scenario._types import (
    OCP_FP8,
    WHOLE_HEAD_FORMATS,
    Layer,
    MaskKind,
    RotaryKind,
    Scenario,
)

MAX_CONTEXT = 2**20


def alibi_slopes(q_heads: int, bias_max: float = 8.0) -> tuple[float, ...]:
    """A geometric series for a power of two of heads. Other heads get the slopes in between."""
    whole = 2 ** (q_heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(q_heads - whole))]
    return tuple(2 ** (-bias_max * step / whole) for step in steps)


def _unlike_sinks(q_heads: int, layer_id: int) -> tuple[float, ...]:
    """From -2 to 9, so that some outweigh their heads' keys and no neighbours are alike."""
    return tuple((7 * head + 3 * layer_id) % 23 / 2 - 2 for head in range(q_heads))


@dataclass(frozen=True, kw_only=True)
class Feature:
    # Of `Layer`, or of `Row` if `per_row`. It is also the incident's key.
    field: str
    # As in "it needs a window". Fixtures store it.
    label: str
    # As in "scenarios with windows". `--json` counts them under it.
    plural: str
    # As in "ignored the window"; per head, one head's. By default, the label less its article.
    noun: str = ""
    off: Any = None
    # Values that show in a context of a few tokens, then others. Per head, one head's.
    examples: tuple[Any, ...] = ()
    per_head: bool = False
    # Per head: values like a model's, from the number of heads and the layer's id.
    of_model: Callable[[int, int], tuple[float, ...]] | None = None
    per_row: bool = False
    # The least and greatest valid number.
    limits: tuple[float, float] | None = None
    # Fields that must be off wherever this is on.
    conflicts: tuple[str, ...] = ()
    # Fields that must be on wherever this is.
    needs: tuple[str, ...] = ()
    # Whether a scenario's swarm decides on it. If not, it comes with the feature that it needs,
    # or with the backend, and its row changes no scenario of a backend that does not declare it.
    in_swarm: bool = True
    # Whether libraries agree on the LSE of a call with it.
    judges_lse: bool = True
    # The field of `Supports` that declares it, and its usual kinds if that lists some.
    switch: str = ""
    kinds: tuple[str, ...] = ()
    # Its name in ledger conditions.
    fact: str = ""
    # Its name in `compiles_on`, if kernels are compiled for it, and whether a search then draws it
    # only if `--compile` names it.
    compile_axis: str | None = None
    compile_is_opt_in: bool = True
    # A function adapter turns it on by naming all of these. Each has the names that libraries use.
    arguments: tuple[tuple[str, ...], ...] = ()
    # The convention, for an adapter that fails the plainest case with it.
    rule: str = ""

    def __post_init__(self) -> None:
        for name in ("switch", "fact"):
            object.__setattr__(self, name, getattr(self, name) or self.field)
        object.__setattr__(self, "noun", self.noun or self.label.removeprefix("a "))

    @property
    def is_option(self) -> bool:
        """A value of the layer that adapters and the oracle are given under the field's name."""
        return not self.per_row and [names[0] for names in self.arguments] == [self.field]

    @property
    def fact_is_number(self) -> bool:
        """Otherwise 0 could not stand for off."""
        return self.limits is not None and self.limits[0] > 0 and not self.per_head

    @property
    def condition(self) -> str:
        """The ledger condition that holds of a call with it."""
        if self.fact_is_number:
            return f"{self.fact} > 0"
        return f"{self.fact} = {'false' if self.off is True else 'true'}"

    def example(self, q_heads: int, number: int = 0) -> Any:
        return (self.examples[number],) * q_heads if self.per_head else self.examples[number]

    def usual(self, q_heads: int, layer_id: int = 0) -> Any:
        return self.of_model(q_heads, layer_id) if self.of_model else self.example(q_heads)

    def setting(self, value: Any) -> dict[str, Any]:
        """The fields of a layer that has it with this value."""
        return {name: BY_FIELD[name].examples[0] for name in self.needs} | {self.field: value}

    def is_on(self, layer: Layer) -> bool:
        return not self.per_row and getattr(layer, self.field) is not self.off

    def is_in(self, scenario: Scenario) -> bool:
        if self.per_row:
            return any(getattr(row, self.field) for step in scenario.steps for row in step.rows)
        return any(self.is_on(layer) for layer in scenario.layers if layer.kv_heads)


FEATURES = (
    Feature(
        field="mask",
        label="a mask",
        plural="masks",
        examples=(("100", "010", "101"),),
        per_row=True,
        switch="masks",
        kinds=get_args(MaskKind),
        fact="masked",
        compile_axis="masks",
        arguments=(("mask", "custom_mask", "attn_mask"),),
        rule="`mask[token, position]` is True where the query sees the key, and is the whole rule.",
    ),
    Feature(
        field="window",
        label="a window",
        plural="windows",
        examples=(3, 64, 130),
        limits=(1, MAX_CONTEXT),
        compile_axis="window",
        compile_is_opt_in=False,
        arguments=(("window", "window_size", "window_left", "sliding_window"),),
        rule="`window` counts the query's own key. FlashAttention's `window_size[0]` and "
        "FlashInfer's `window_left` are `window - 1`.",
    ),
    Feature(
        field="chunk",
        label="a chunk",
        plural="chunks",
        examples=(2, 64, 130),
        limits=(1, MAX_CONTEXT),
        compile_axis="chunk",
        arguments=(("chunk", "attention_chunk", "attention_chunk_size"),),
        rule="The query at `p` sees only keys `k` with `k // chunk == p // chunk`.",
    ),
    Feature(
        field="causal",
        label="non-causal attention",
        plural="non-causal",
        off=True,
        examples=(False,),
        switch="non_causal",
        arguments=(("causal", "is_causal"),),
        rule="With `causal=False`, each query sees to the end of its row's context.",
    ),
    Feature(
        field="window_right",
        label="a right edge",
        plural="right edges",
        examples=(1, 0, 64),
        limits=(0, MAX_CONTEXT),
        needs=("causal",),
        arguments=(("window_right", "window_size_right"),),
        rule="With `causal=False`, the query at `p` sees no key after `p + window_right`.",
    ),
    Feature(
        field="topk",
        label="a selection",
        plural="sparse layers",
        examples=(3, 64, 2048),
        limits=(1, 2**14),
        # A selection is the whole rule, and gives no distances.
        conflicts=("mask", "window", "chunk", "window_right", "alibi"),
        switch="sparse",
        compile_axis="sparse",
        arguments=(("selected", "indices", "topk_indices", "sparse_indices"),),
        rule="`selected[token]` lists the positions in its row that a query sees, in any order, "
        "with -1 anywhere for none. It is the whole rule.",
    ),
    Feature(
        field="softcap",
        label="a soft cap",
        plural="soft caps",
        examples=(1.0, 30.0),
        limits=(1e-3, 1e6),
        compile_axis="softcap",
        arguments=(("softcap", "logits_soft_cap", "logit_cap"),),
        rule="The cap comes after the scale: `softcap * tanh(scale * dot(q, k) / softcap)`.",
    ),
    Feature(
        field="sinks",
        label="sinks",
        plural="sinks",
        noun="sink",
        examples=(2.0,),
        per_head=True,
        of_model=_unlike_sinks,
        limits=(-1e6, 1e6),
        # Libraries differ on whether the LSE includes the sink.
        judges_lse=False,
        compile_axis="sinks",
        arguments=(("sinks", "s_aux"),),
        rule="A sink is the logit of one more key, whose value is zero. It is not scaled.",
    ),
    Feature(
        field="alibi",
        label="ALiBi",
        plural="ALiBi",
        noun="ALiBi slope",
        examples=(0.5,),
        per_head=True,
        of_model=lambda q_heads, _: alibi_slopes(q_heads),
        limits=(0, 16),
        # Kernels shift a query's bias by a constant of their choice, which moves the LSE and a
        # sink's weight. A mask gives no positions to measure the distance by.
        conflicts=("sinks", "mask"),
        judges_lse=False,
        compile_axis="alibi",
        arguments=(("alibi", "alibi_slopes"),),
        rule="A head's slope times the distance from query to key is taken off the scaled logit.",
    ),
    Feature(
        field="cache_dtype",
        label="an FP8 cache",
        plural="FP8 caches",
        examples=OCP_FP8,
        switch="cache_dtypes",
        kinds=OCP_FP8,
        fact="fp8",
        compile_axis="fp8",
        arguments=(("k_scale", "k_descale"), ("v_scale", "v_descale")),
        rule="A key is the stored number times `k_scale`, and a value likewise with `v_scale`.",
    ),
    Feature(
        field="head_scales",
        label="head scales",
        plural="head scales",
        examples=(((0.5, 2.0), (1.5, 0.75)),),
        conflicts=("latent",),
        needs=("cache_dtype",),
        in_swarm=False,
        rule="In such a layer, `k_scale` and `v_scale` are float32 `[kv_heads]`.",
    ),
    Feature(
        field="token_scales",
        label="a cache with token scales",
        plural="caches with token scales",
        examples=WHOLE_HEAD_FORMATS,
        conflicts=("cache_dtype",),
        kinds=WHOLE_HEAD_FORMATS,
        compile_axis="token_scales",
        arguments=(("k_scale_cache",), ("v_scale_cache",)),
        rule="A key is the stored number times `k_scale_cache[page, slot, kv_head]`, and a value "
        "likewise with `v_scale_cache`. docs/contract.md has the formats with blocks and 4 bits.",
    ),
    Feature(
        field="cp_size",
        label="context parallelism",
        plural="context parallelism",
        examples=(2, 4, 8),
        limits=(2, 64),
        # Ranks are merged by LSE, and engines deal out only contexts that are seen whole.
        conflicts=(
            *("mask", "window", "chunk", "window_right", "topk"),
            *("sinks", "alibi", "token_scales"),
        ),
        switch="context_parallel",
        compile_axis="context_parallel",
        arguments=(("cp_size", "cp_world_size", "dcp_world_size"), ("cp_rank", "dcp_rank")),
        rule="A rank's caches hold the positions `p` with `p % cp_size == cp_rank`, each at index "
        "`p // cp_size`. `kv_lens` counts the whole context.",
    ),
    Feature(
        field="rotary",
        label="a rotary embedding",
        plural="rotary embeddings",
        examples=get_args(RotaryKind),
        # A mask gives no positions. In the other two, a rotation changes what is stored beside K.
        conflicts=("mask", "latent", "token_scales"),
        kinds=get_args(RotaryKind),
        compile_axis="rotary",
        rule="Queries and new keys come unrotated. `model.cos_sin[layer.id][position]` has each "
        "pair's cosine and then its sine, and `(x, y)` becomes `(x·cos - y·sin, y·cos + x·sin)`.",
    ),
    Feature(
        field="indexer",
        label="an indexer",
        plural="indexers",
        off=False,
        examples=(True,),
        needs=("topk", "token_scales"),
        in_swarm=False,
    ),
    Feature(
        field="latent",
        label="a latent cache",
        plural="latent caches",
        off=False,
        switch="latent_dims",
    ),
    Feature(
        field="shares_cache",
        label="a shared cache",
        plural="shared caches",
        switch="shared_cache",
        fact="shared_cache",
    ),
)
BY_FIELD = {feature.field: feature for feature in FEATURES}
SWARM_FEATURES = tuple(feature for feature in FEATURES if feature.in_swarm)
OPTIONS = tuple(feature for feature in FEATURES if feature.is_option)
# With those that the oracle is not given: a selection's size, the ranks and the rotation.
LAYER_OPTIONS = (*OPTIONS, *(BY_FIELD[name] for name in ("topk", "cp_size", "rotary")))
# Options that are a number of tokens, and so are drawn and shrunk together with the contexts.
LENGTHS = tuple(option.field for option in OPTIONS if option.limits == (1, MAX_CONTEXT))
# Options that count something, and so shrink towards small numbers.
COUNTS = tuple(each.field for each in LAYER_OPTIONS if type(each.examples[0]) is int)
PER_HEAD = tuple(feature.field for feature in FEATURES if feature.per_head)


def features_of(layer: Layer) -> Iterator[Feature]:
    return (feature for feature in FEATURES if feature.is_on(layer))


def options_of(layer: Layer) -> dict[str, Any]:
    return {option.field: getattr(layer, option.field) for option in OPTIONS}


def conflicts_of(field: str) -> set[str]:
    """Both ways, since a conflict is declared on one side only."""
    others = {feature.field for feature in FEATURES if field in feature.conflicts}
    return others | set(BY_FIELD[field].conflicts)
