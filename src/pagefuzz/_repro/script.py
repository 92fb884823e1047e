"""Puts a script together: what was found, the case, the adapter's code and the driver."""

import ast
import dataclasses
import os
import re
import sys

import msgspec

from pagefuzz._harness import recorder
from pagefuzz._report.text import evidence, title
from pagefuzz._repro import checks, driver, one_call, operands
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.aims import Aims, aims_for
from pagefuzz._repro.case import Case, bucket_name
from pagefuzz._repro.layout import import_block, laid_out
from pagefuzz._repro.literals import Call, Code, literal
from pagefuzz._repro.modules import Import
from pagefuzz._repro.needs import ATTEMPTS, Attempt, fields_for, flags_for
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.preparing import PREPARE
from pagefuzz._repro.scopes import global_references
from pagefuzz._repro.template import rendered
from pagefuzz.backends._protocol import Batch
from pagefuzz.oracle._bound import LSE_SLACK
from pagefuzz.scenario import Layer, Pool
from pagefuzz.scenario._geometry import buckets
from pagefuzz.scenario._types import EVEN_QUERIES

_HEADER = (
    '"""A case from pagefuzz: it fails while the defect is there, and passes once it is fixed."""'
)
_EVERY_FIELD = {
    *(field.name for record in (Layer, Pool) for field in msgspec.structs.fields(record)),
    *(field.name for field in dataclasses.fields(Batch)),
}
_RUNS_OF_A_RACE = 3
_LIMITS = {"max_rows", "max_tokens", "max_kv_len", "buckets"}
# The reference's further arguments, by the flag that calls for them.
_OPTIONS = {"sink_logits": "sink", "slopes": "slope, kv_len", "masks": "visible"}


class Writer:
    def __init__(self, order: Order) -> None:
        assert order.fixture.failure is not None
        self.order, self.fixture, self.failure = order, order.fixture, order.fixture.failure
        self.adapter = Adapter(order.spec)
        scenarios = self.fixture.scenarios
        self.cases = [Case(scenario, self.adapter.supports) for scenario in scenarios]
        self.buckets = list(dict.fromkeys(b for each in scenarios for b in buckets(each)))
        self.capture = "capture"
        if self.buckets and order.device == "cpu":
            self.capture = self.adapter.extract.take(recorder.__name__, "record")

    def script(self, attempt: Attempt) -> Script:
        adapter = self.adapter
        reads = _EVERY_FIELD if attempt.faithful and adapter.is_class else adapter.reads
        aims = aims_for(self.cases[-1].inputs, self.failure, attempt.aimed_queries)
        kinds = {
            "class": adapter.is_class,
            "writes": adapter.writes,
            "aims": bool(aims),
            # An adapter may hash the records that it is given, or copy them with `replace`.
            "dataclasses": self.buckets
            or adapter.extract.stand_ins
            or any(source.module == "dataclasses" for source, _ in adapter.extract.imports)
            or (adapter.is_class and attempt != ATTEMPTS[0]),
        }
        traits = adapter.extract.stand_ins | {kind for kind, holds in kinds.items() if holds}
        flags = flags_for(self.order, attempt, self.cases, traits, reads)
        values = self._values(attempt, flags)
        is_one_call = one_call.suffices(flags)
        if "masks" in flags:
            flags.add("one_mask" if is_one_call else "step_masks")
        write = self._one_call if is_one_call else self._any_case
        facts, templates = write(flags, fields_for(flags, reads), aims, values)
        helpers = {"fp8": operands.FP8, "masks": operands.MASKS}
        templates[:0] = [helper for flag, helper in helpers.items() if flag in flags]

        prelude = rendered(driver.PRELUDE, flags, values)
        gap = "\n\n\n" if "dataclasses" in flags else "\n"
        code = "\n\n\n".join(rendered(each, flags, values) for each in templates if each)
        code = re.sub(r"\n +\n", "\n", code)  # where there is nothing to observe
        imports, modules = laid_out(adapter.extract)
        chains = global_references(ast.parse(f"{prelude}\n{code}"), ())
        used = {ast.unparse(chain[0]) for chain in chains}
        imports += [(source, name) for name, source in driver.IMPORTS.items() if name in used]
        if "dataclasses" not in flags:
            imports.append((Import("types", "SimpleNamespace"), "struct"))
        tape = [text for module, text in modules.items() if module.loaded is recorder]
        copied = [text for module, text in modules.items() if module.loaded is not recorder]
        sections = [
            f"{_HEADER}\n\n{import_block(imports, _environment())}\n\n{prelude}{gap}"
            + "\n".join([f"FOUND = {literal(self._found(), used=8)}", *facts]),
            "# The code under test\n" + "\n\n\n".join(copied) if copied else "",
            *(f"# A stand-in for CUDA graphs on a CPU\n{text}" for text in tape),
            f"# The driver\n{code}",
        ]
        generated = "tensors generated from a seed" + ", with aimed queries" * bool(aims)
        return Script(
            text="\n\n\n".join(filter(None, sections)) + "\n",
            data="the fixture's exact tensors" if attempt.exact else generated,
            copied_files=[str(m.path) for m in modules if not m.name.startswith("pagefuzz.")],
            python_path=adapter.python_path(),
        )

    def _one_call(
        self, flags: set[str], wanted: set[str], aims: Aims, values: dict[str, object]
    ) -> tuple[list[str], list[str]]:
        """The literals and the templates. It adds to `values` what only these templates take."""
        reads_limits = bool(wanted & _LIMITS)
        case = one_call.flattened(self.cases[0].literal(flags, wanted, aims), reads_limits)
        masked = one_call.MASKED if "masks" in flags else {}
        batch = {k: Code(masked.get(k, v)) for k, v in one_call.BATCH_FIELDS.items() if k in wanted}
        values |= {
            "case": "**CASE",
            "fields": ", ".join(case.fields),
            "limits": "limits" if reads_limits else "None",
            "batch": literal(Call("struct", dict(batch)), indent=4, used=8),
            "call": literal(self._call(one_call.ARGUMENTS | masked, "knobs"), indent=4, used=9),
            "stored": "stored_" * ("fp8" in flags),
            "halves": "[k_cache]" if "latent" in flags else "(k_cache, v_cache)",
        }
        reference = checks.REFERENCE * bool(flags & {"output", "lse"})
        return [f"CASE = {literal(case, used=7)}"], [reference, one_call.RUN, driver.MAIN]

    def _any_case(
        self, flags: set[str], wanted: set[str], aims: Aims, values: dict[str, object]
    ) -> tuple[list[str], list[str]]:
        facts = [
            f"{bucket_name(bucket)} = {literal(Call('struct', msgspec.structs.asdict(bucket)))}"
            for bucket in self.buckets
        ]
        facts += ["# Each bucket's first step is what its graph is captured on."] * bool(facts)
        if earlier := [case.literal(flags, wanted, {}) for case in self.cases[:-1]]:
            facts.append(f"EARLIER = {literal(earlier, used=10)}")
        facts.append(f"CASE = {literal(self.cases[-1].literal(flags, wanted, aims), used=7)}")
        values |= {
            "case": "CASE",
            "call": literal(self._call(driver.ARGUMENTS, "case.knobs"), indent=12, used=9),
            "capture": self.capture,
            "eager": "watched(forward)" if "overrun" in flags else "forward",
            "lses": "lses = " * ("lse" in flags),
            "contents": "before" if "writes" in flags else "kv",
            "owner": "owner" if "readers" in flags else "layer.id",
            "cache_dtype": "dtype" if "fp8" in flags else "case.dtype",
            # FP8 holds no 777, and cannot be compared as it is.
            "canary": 448 if "fp8" in flags else 777,
            "widened": ".float()" * ("fp8" in flags),
        }
        observe = "\n        ".join(checks.OBSERVATIONS.get(self.failure.check, ()))
        values["observe"] = rendered(observe, flags, values)
        return facts, [
            PREPARE,
            driver.BATCH * self.adapter.is_class,
            driver.CUDA_CAPTURE * ({"graphs", "cuda"} <= flags),
            checks.OVERRUNS * ("overrun" in flags),
            driver.RUN,
            checks.REFERENCE * bool(flags & {"output", "lse"}),
            checks.JUDGES.get(self.failure.check, ""),
            driver.MAIN,
        ]

    def _call(self, sources: dict[str, str], knobs: str) -> Call:
        names = self.adapter.arguments
        given = {name: Code(sources.get(name, f"{knobs}[{name!r}]")) for name in names}
        return Call(self.adapter.expression, dict(given))

    def _found(self) -> list[str]:
        fixture, failure = self.fixture, self.failure
        name = " ".join(filter(None, (fixture.backend, fixture.version)))
        # The script's data is its own, so the fixture's wrong value would only mislead.
        stale = failure.check in ("output", "lse")
        lines = [x for x in evidence(fixture, failure) if not (stale and failure.message in x)]
        return [f"{title(name, failure)} on {fixture.device}, torch {fixture.torch}", *lines]

    def _values(self, attempt: Attempt, flags: set[str]) -> dict[str, object]:
        data, supports = self.fixture.scenario.data, self.adapter.supports
        q_gain = 0 if data.queries in EVEN_QUERIES else data.gain
        gains = {"q": q_gain, "k": 1, "v": data.value_scale}
        return {
            "device": self.order.device,
            "seed": attempt.seed,
            "source": "read" if attempt.exact else "draw",
            "shift": f"{data.logit_shift:g}",
            "gains": gains,
            "q_gain": gains["q"],
            "v_gain": gains["v"],
            "channels": ", slice(1, None)" * ("shifted" in flags),
            "adapter": self.adapter.expression,
            "check": self.failure.check,
            "options": "".join(f", {names}" for flag, names in _OPTIONS.items() if flag in flags),
            "bits": "torch.uint8" if "fp8" in flags else "torch.int16",
            "logit_error": f" + {supports.logit_error!r}" * bool(supports.logit_error),
            "tanh_error": supports.tanh_error,
            "lse_slack": LSE_SLACK,
            "timeout": f"{self.order.timeout:g}",
            # A first run loads kernels, which waits for the device and may hide a race.
            "runs": max(self.order.runs, _RUNS_OF_A_RACE * ("lag" in flags)),
        }


def _environment() -> str:
    """A finding under Triton's interpreter needs it, wherever the script is run."""
    if os.environ.get("TRITON_INTERPRET") != "1" or "triton" not in sys.modules:
        return ""
    return 'import os\n\nos.environ["TRITON_INTERPRET"] = "1"'
