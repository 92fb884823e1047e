"""Puts a script together: what was found, the case, the adapter's code and the driver."""

import os
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._errors import UsageError
from pagefuzz._harness.staging import Stage
from pagefuzz._report.text import evidence, title
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.case import Case, exact_elements
from pagefuzz._repro.cutter.branches import Branches
from pagefuzz._repro.cutter.extract import Extract
from pagefuzz._repro.cutter.inlining import inlining, without_annotations
from pagefuzz._repro.cutter.layout import import_block, laid_out
from pagefuzz._repro.cutter.modules import Import
from pagefuzz._repro.cutter.source import rewritten
from pagefuzz._repro.literals import literal
from pagefuzz._repro.order import ATTEMPTS, Attempt, Order, Script
from pagefuzz._repro.standalone import driver, stand_ins
from pagefuzz.backends._protocol import KVCache

_HEADER = (
    '"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""'
)
# Exact tensors past this many elements would not fit in a bug report.
_MOST_EXACT_ELEMENTS = 2**22
_CPU = torch.device("cpu")


class Writer:
    def __init__(self, order: Order) -> None:
        self.order, self.fixture, self.failure = order, order.fixture, order.failure
        self.stages = [Stage(Inputs(each, _CPU), _CPU) for each in self.fixture.scenarios]
        layers = [layer for scenario in self.fixture.scenarios for layer in scenario.layers]
        self._adapter = cache(lambda is_whole: Adapter(order.spec, () if is_whole else layers))

    def scripts(self) -> list[Script]:
        is_small = sum(map(exact_elements, self.stages)) <= _MOST_EXACT_ELEMENTS
        return [self.script(attempt) for attempt in ATTEMPTS if is_small or not attempt.exact]

    def cases(self, attempt: Attempt) -> list[Case]:
        adapter = self._adapter(attempt.faithful)
        return [Case(self.order, stage, adapter, attempt) for stage in self.stages]

    def script(self, attempt: Attempt) -> Script:
        adapter, cases = self._adapter(attempt.faithful), self.cases(attempt)
        *earlier, case = cases
        ours, driver_code = _cut_driver(cases, adapter)
        needed = ours.stand_ins | adapter.extract.stand_ins | {"struct"}
        imports, copied = laid_out(adapter.extract)
        # An adapter may hash the records that it is given, or copy them with `replace`.
        if not adapter.is_class or not (
            any(each.has_graphs for each in cases)
            or adapter.extract.stand_ins - {"KVCache"}
            or any(source.module == "dataclasses" for source, _ in imports)
            or attempt != ATTEMPTS[0]
        ):
            needed.remove("struct")
            imports.append((Import("types", "SimpleNamespace"), "struct"))
        taken = {name: owner for name, owner in ours.owners.items() if name not in needed}
        records = Extract(stand_ins, taken, _plain)
        for name in sorted(needed):
            has_methods = name == "KVCache" and attempt != ATTEMPTS[0]
            records.take(KVCache.__module__ if has_methods else stand_ins.__name__, name)
        imports += laid_out(ours)[0] + laid_out(records)[0]

        fields = {*re.findall(r"\.(\w+)", driver_code), *adapter.reads}
        fields |= {name for each in cases for name in each.per_head}
        values = {"FOUND": self._found(), **({"EARLIER": earlier} if earlier else {}), "CASE": case}
        literals = (f"{k} = {literal(v, fields, used=len(k) + 3)}" for k, v in values.items())
        preface = "".join(f"{text}\n\n\n" for text in laid_out(records)[1].values())
        sections = [
            f"{_HEADER}\n\n{import_block(imports, _environment())}\n\n{preface}"
            + "\n".join(literals),
            "# The code under test\n" + "\n\n\n".join(copied.values()) if copied else "",
            f"# The driver\n{driver_code.strip()}",
        ]
        generated = "tensors generated from a seed" + ", with aimed queries" * case.is_aimed
        return Script(
            text="\n\n\n".join(filter(None, sections)) + "\n",
            data="the fixture's exact tensors" if attempt.exact else generated,
            copied_files=[str(m.path) for m in copied if not m.name.startswith("pagefuzz.")],
            python_path=adapter.python_path(),
        )

    def _found(self) -> list[str]:
        fixture, failure = self.fixture, self.failure
        name = " ".join(filter(None, (fixture.backend, fixture.version)))
        # The script's data is its own, so the fixture's wrong value would only mislead.
        stale = failure.check in ("output", "lse")
        lines = [x for x in evidence(fixture, failure) if not (stale and failure.message in x)]
        return [f"{title(name, failure)} on {fixture.device}, torch {fixture.torch}", *lines]


def _cut_driver(cases: Sequence[Case], adapter: Adapter) -> tuple[Extract, str]:
    branches, taken = Branches(list(_bindings(cases))), adapter.extract.owners
    extract = Extract(driver, taken, lambda text: rewritten(_plain(text), branches))
    main = extract.take(driver.__name__, "main")
    arguments = f"CASE, {'EARLIER' if len(cases) > 1 else '[]'}, {adapter.expression}"
    parts = [*laid_out(extract)[1].values(), f'if __name__ == "__main__":\n    {main}({arguments})']
    inline = partial(inlining, kept=["reference"], taken=taken)
    code = rewritten("\n" + "\n\n\n".join(parts) + "\n", inline, branches)
    return extract, re.sub("\n{4,}", "\n\n\n", code)


@cache
def _plain(text: str) -> str:
    return rewritten(text, without_annotations)


def _bindings(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    """What the driver's variables may be at any one time."""
    for case in cases:
        for step, layer in product(case.steps, case.layers):
            pool = case.pools[layer.pool]
            yield {"case": case, "step": step, "layer": layer, "pool": pool, "device": case.device}


def _environment() -> str:
    """A finding under Triton's interpreter needs it, wherever the script is run."""
    if os.environ.get("TRITON_INTERPRET") != "1" or "triton" not in sys.modules:
        return ""
    return 'import os\n\nos.environ["TRITON_INTERPRET"] = "1"'


def main(exchange: Path) -> None:
    """`pagefuzz repro` runs this in a process of its own, since it imports the backend."""
    try:
        exchange.write_bytes(pickle.dumps(Writer(pickle.loads(exchange.read_bytes())).scripts()))
    except UsageError as error:
        exchange.write_bytes(pickle.dumps(str(error)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
