"""Tiny scenarios that make a backend compile the kernels that a larger one will need."""

from collections.abc import Callable, Iterator
from functools import partial

from msgspec.structs import replace

from pagefuzz.scenario import Layer, Scenario, Step, Supports
from pagefuzz.scenario._features import FEATURES
from pagefuzz.scenario._geometry import cached_layers, mask_kinds
from pagefuzz.scenario._simple import one_step


def warm_ups(
    supports: Supports, scenario: Scenario
) -> Iterator[tuple[str, Callable[[], Scenario]]]:
    """For each layer, a name for the kernel that it needs and a tiny scenario that needs it too."""
    masked = any(row.mask for step in scenario.steps for row in step.rows)
    for layer in cached_layers(scenario) if supports.compiles_on else ():
        page_size = scenario.pools[layer.pool].page_size
        axes = {
            "dtype": scenario.dtype,
            "head_dim": f"head size {layer.head_dim}"
            + f"/{layer.v_head_dim}" * bool(layer.v_head_dim),
            "page_size": f"pages of {page_size}",
            "group": f"groups of {layer.group}",
        }
        for feature in FEATURES:
            if feature.compile_axis and (masked if feature.per_row else feature.is_on(layer)):
                # Each kind of cache is a kernel of its own.
                is_kind = feature.kinds and not feature.per_row
                name = getattr(layer, feature.field) if is_kind else feature.plural
                axes[feature.compile_axis] = name
        what = ", ".join(str(axes[axis]) for axis in supports.compiles_on if axes.get(axis))
        yield what or "a first kernel", partial(_warm_up, supports, scenario, layer, masked)


def _warm_up(supports: Supports, scenario: Scenario, layer: Layer, masked: bool) -> Scenario:
    with_mask = masked and "masks" in supports.compiles_on
    page_size = scenario.pools[layer.pool].page_size
    tiny = one_step(
        supports,
        [(1 + (with_mask and supports.max_q_len != 1), 5)],
        layer=replace(layer, pool=0, shares_cache=None),
        dtype=scenario.dtype,
        page_size=page_size if "page_size" in supports.compiles_on else None,
    )
    (row,), has_spans = tiny.steps[0].rows, "span" in mask_kinds(scenario.steps)
    mask = ("1",) if row.q_len == 1 else ("11", "11") if has_spans else ("10", "01")
    return replace(tiny, steps=(Step(rows=(replace(row, mask=mask),)),)) if with_mask else tiny
