"""Puts a script together: what was found, the case, the adapter's code and the driver."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import product

import torch

from pagefuzz._data.inputs import Inputs
from pagefuzz._harness.staging import Stage
from pagefuzz._report.text import title
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.case import Case, exact_elements
from pagefuzz._repro.cutter.branches import Branches, annotations
from pagefuzz._repro.cutter.inlining import inlining
from pagefuzz._repro.cutter.layout import import_block, laid_out
from pagefuzz._repro.cutter.modules import STAND_INS, Import, Modules
from pagefuzz._repro.cutter.source import rewritten
from pagefuzz._repro.literals import literal
from pagefuzz._repro.order import ATTEMPTS, Attempt, Order, Script
from pagefuzz._repro.standalone import driver
from pagefuzz.backends._loading import load

HEADER = (
    '"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""'
)
# Exact tensors past this many elements would not fit in a bug report.
_MOST_EXACT_ELEMENTS = 2**22
_CPU = torch.device("cpu")


def scripts(order: Order) -> list[Script]:
    """From the shortest to the one that is most like the fixture. This imports the backend."""
    writer = Writer(order)
    is_small = sum(map(exact_elements, writer.stages)) <= _MOST_EXACT_ELEMENTS
    return [writer.script(attempt) for attempt in ATTEMPTS if is_small or not attempt.exact]


class Writer:
    def __init__(self, order: Order) -> None:
        self.order, self.fixture, self.failure = order, order.fixture, order.failure
        in_fp8 = load(order.spec).supports.fp8_queries
        self.stages = [Stage(Inputs(each, _CPU, in_fp8)) for each in self.fixture.scenarios]

    def parts(self, attempt: Attempt) -> tuple[Adapter, list[Case]]:
        adapter = Adapter(self.order.spec, attempt.faithful)
        return adapter, [Case(self.order, stage, adapter, attempt) for stage in self.stages]

    def script(self, attempt: Attempt) -> Script:
        adapter, cases = self.parts(attempt)
        *earlier, case = cases
        branches = Branches(list(_bindings(cases)))
        ours = Modules(driver, annotations, branches)
        main = adapter.extract.take(ours[driver.__name__], "main")
        imports, code = laid_out(adapter.extract)
        if not adapter.is_class:
            imports.append((Import("types", "SimpleNamespace"), "struct"))
        stand_ins = code.pop(STAND_INS) + "\n\n\n" if STAND_INS in code else ""
        pieces = [text for module, text in code.items() if module.neighbours is ours]
        driver_code = rewritten("\n" + "\n\n\n".join(pieces) + "\n", inlining, branches)
        copied = {m: text for m, text in code.items() if m.neighbours is not ours}

        fields = {*re.findall(r"\.(\w+)", driver_code), *adapter.reads}
        fields |= {name for each in cases for name in each.per_head}
        values = {
            "FOUND": found(self.order),
            **({"EARLIER": earlier} if earlier else {}),
            "CASE": case,
        }
        arguments = f"CASE, {adapter.expression}" + ", EARLIER" * bool(earlier)
        sections = [
            f"{HEADER}\n\n{import_block(imports, environment())}\n\n{stand_ins}"
            + "\n".join(f"{k} = {literal(v, fields, used=len(k) + 3)}" for k, v in values.items()),
            "# The code under test\n" + "\n\n\n".join(copied.values()) if copied else "",
            "# The driver\n" + re.sub("\n{4,}", "\n\n\n", driver_code.strip()),
            f'if __name__ == "__main__":\n    {main}({arguments})',
        ]
        generated = "tensors generated from a seed" + ", with aimed queries" * case.is_aimed
        return Script(
            text="\n\n\n".join(filter(None, sections)) + "\n",
            data="the fixture's exact tensors" if attempt.exact else generated,
            copied_files=adapter.files_of(copied),
            python_path=adapter.python_path(),
            versions=adapter.versions(),
        )


def found(order: Order) -> list[str]:
    fixture, failure = order.fixture, order.failure
    name = " ".join(filter(None, (fixture.backend, fixture.version)))
    return [f"{title(name, failure)} on {fixture.device}, torch {fixture.torch}", *order.evidence()]


def _bindings(cases: Sequence[Case]) -> Iterator[dict[str, object]]:
    """What the driver's variables may be at any one time."""
    for case in cases:
        for step, layer in product(case.steps, case.layers):
            yield {"case": case, "step": step, "layer": layer, "device": case.device}


def environment() -> str:
    """A finding under Triton's interpreter needs it, wherever the script is run."""
    if os.environ.get("TRITON_INTERPRET") != "1" or "triton" not in sys.modules:
        return ""
    # Finding no GPU, vLLM replaces Triton by a stub, unless the GPUs were hidden on purpose.
    hidden = ', CUDA_VISIBLE_DEVICES=""' * (not torch.cuda.is_available())
    return f'import os\n\nos.environ.update(TRITON_INTERPRET="1"{hidden})'
