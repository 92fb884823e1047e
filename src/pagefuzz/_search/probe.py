"""When a backend raises on plain shapes, finds the shapes it takes and says how to declare them."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from pagefuzz._shrink import edits
from pagefuzz._shrink.repair import repair
from pagefuzz._worker.worker import Worker
from pagefuzz.scenario import Scenario, Step, Supports
from pagefuzz.scenario._geometry import padding_row
from pagefuzz.scenario._simple import one_step, plain_layer, preferred
from pagefuzz.scenario._supports import refusal

_SIZES = {
    "head_dims": (8, 16, 20, 24, 32, 40, 48, 64, 72, 80, 96, 112, 128, 160, 192, 256),
    "page_sizes": (1, 2, 3, 4, 5, 8, 16, 24, 32, 48, 64, 128, 256, 512),
    "groups": (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 32),
}
_PADDING = {"no_context": (1, 0), "no_queries": (0, 0), "dummy_page": (1, 1)}


class Probe:
    def __init__(
        self, worker: Worker, supports: Supports, allowed: Callable[[Scenario], bool]
    ) -> None:
        self.worker, self.supports, self.allowed = worker, supports, allowed

    def declaration(self) -> dict[str, Any] | None:
        """Arguments for `supports` that leave out what raised; None if everything did."""
        base = next((each for each in self._plain_cases() if self._runs(each)), None)
        if base is None:
            return None
        found: dict[str, Any] = {}
        for field, variants in self._variations(base).items():
            outcomes = {value: self._runs(scenario) for value, scenario in variants.items()}
            if False in outcomes.values():
                taken = [value for value, runs in outcomes.items() if runs]
                if field == "strided_q":
                    found[field] = False
                elif field == "max_q_len":
                    found[field] = max(taken, default=1)
                elif taken or field == "padding":
                    found[field] = taken
        return found

    def _runs(self, scenario: Scenario) -> bool | None:
        """None if it could not be tried. A wrong answer counts as taken: that is a finding."""
        scenario = repair(scenario, self.supports)
        if refusal(self.supports, scenario) or not self.allowed(scenario):
            return None
        verdict = self.worker.run(scenario)
        return all(each.check != "error" for each in verdict.failures) if verdict.checked else None

    def _plain_cases(self) -> Iterator[Scenario]:
        batches = ([(1, 5)], [(1, 300), (1, 70)], [(4, 4)])
        shapes = product(batches, (16, 64, 256, 1), (64, 128, 32), (1, 4, 8), self.supports.dtypes)
        for lengths, page_size, head_dim, group, dtype in shapes:
            layer = plain_layer(
                preferred(self.supports.head_dims, head_dim),
                preferred(self.supports.groups, group),
                2,
            )
            size = preferred(self.supports.page_sizes, page_size)
            yield replace(
                one_step(self.supports, lengths, layer=layer, page_size=size), dtype=dtype
            )

    def _variations(self, base: Scenario) -> dict[str, dict[Any, Scenario]]:
        layer, rows, supports = base.layers[0], base.steps[0].rows, self.supports

        def with_rows(*new_rows: Any) -> Scenario:
            return replace(base, steps=(Step(rows=new_rows),))

        return {
            "dtypes": {dtype: replace(base, dtype=dtype) for dtype in supports.dtypes},
            "head_dims": {
                size: replace(base, layers=(edits.with_head_dim(layer, size),))
                for size in _SIZES["head_dims"]
            },
            "groups": {
                group: replace(base, layers=(edits.with_heads(layer, layer.kv_heads, group),))
                for group in _SIZES["groups"]
            },
            "page_sizes": {size: edits.with_page_size(base, size) for size in _SIZES["page_sizes"]},
            "layouts": {
                layout: edits.set_pools(base, layout=layout) for layout in supports.layouts
            },
            "storages": {each: edits.set_pools(base, storage=each) for each in supports.storages},
            "strided_q": {True: replace(base, fused_qkv=True)},
            "max_q_len": {
                q_len: with_rows(replace(rows[0], q_len=q_len, kv_len=q_len + 4))
                for q_len in (1, 2, 4, 8, 16, 40)
            },
            "padding": {
                kind: with_rows(*rows, padding_row(*lengths, base.pools))
                for kind, lengths in _PADDING.items()
            },
        }


def as_advice(declaration: dict[str, Any]) -> str:
    arguments = ", ".join(f"{name}={value!r}" for name, value in declaration.items())
    return (
        "It raises on some plain shapes. If it is not meant to take them, declare the rest "
        f"(a class passes the same arguments to Supports):\n@pagefuzz.supports({arguments})"
    )
