"""Puts a script together: what was found, the case, the adapter's code and the driver."""

import ast
import dataclasses
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import msgspec

from pagefuzz._errors import UsageError
from pagefuzz._harness import recorder
from pagefuzz._report.text import evidence, title
from pagefuzz._repro import checks, driver
from pagefuzz._repro.aims import aims_for
from pagefuzz._repro.case import Case, bucket_name
from pagefuzz._repro.extract import Extract
from pagefuzz._repro.layout import import_block, laid_out
from pagefuzz._repro.literals import Call, Code, literal
from pagefuzz._repro.modules import Import
from pagefuzz._repro.needs import Attempt, fields_for, flags_for
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.scopes import global_references
from pagefuzz._repro.template import rendered
from pagefuzz.backends import _registry
from pagefuzz.backends._function import read_signature
from pagefuzz.backends._protocol import Batch
from pagefuzz.oracle._bound import LSE_SLACK
from pagefuzz.scenario import Layer, Pool
from pagefuzz.scenario._geometry import buckets

_HEADER = '''"""A failing case of paged attention, reduced by pagefuzz. Run it with Python.

It exits with an error while the defect is there, and prints "passed" once it is fixed.
"""'''
_DRIVER_IMPORTS = {
    **{name: Import(name) for name in ("base64", "faulthandler", "io", "lzma", "sys", "torch")},
    "namedtuple": Import("collections", "namedtuple"),
    "suppress": Import("contextlib", "suppress"),
    "make_dataclass": Import("dataclasses", "make_dataclass"),
    "accumulate": Import("itertools", "accumulate"),
    "product": Import("itertools", "product"),
}
_DRIVER_GLOBALS = (
    "CASE DEVICE EARLIER FOUND KVCache "
    "batch_of capture check declared ints prepare reference run struct"
)
_EVERY_FIELD = {
    *(field.name for record in (Layer, Pool) for field in msgspec.structs.fields(record)),
    *(field.name for field in dataclasses.fields(Batch)),
}


class Writer:
    def __init__(self, order: Order) -> None:
        self.order, self.fixture = order, order.fixture
        self.backend = _registry.load(order.spec)
        self.is_class = inspect.isclass(self.backend.source)
        scenarios = (*self.fixture.preceded_by, self.fixture.scenario)
        self.cases = [Case(scenario, self.backend.supports) for scenario in scenarios]
        self.buckets = list(dict.fromkeys(b for each in scenarios for b in buckets(each)))

        self.adapter, self.extract = self._copy(keep_supports=False)
        if "supports" in self._words():
            self.adapter, self.extract = self._copy(keep_supports=True)
        self.read = self._words() if self.is_class else self._arguments()
        self.capture = "capture"
        if self.buckets and order.device == "cpu":
            self.capture = self.extract.take(recorder.__name__, "record")

    def _copy(self, keep_supports: bool) -> tuple[str, Extract]:
        module, (name, *attributes) = _place_of(self.order.spec, self.backend.source)
        taken: dict[str, object] = {word: "driver" for word in _DRIVER_GLOBALS.split()}
        taken |= {word: source.identity for word, source in _DRIVER_IMPORTS.items()}
        # The driver calls the adapter from inside `run`, where a local name would hide it.
        if re.search(
            rf"(?<![\w.\"$]){re.escape(name)}(?![\w\"])", re.sub(r'#.*|""".*', "", driver.RUN)
        ):
            taken[name] = "driver"
        extract = Extract(module, taken)
        extract.keeps_supports = keep_supports
        return ".".join([extract.take(module.__name__, name), *attributes]), extract

    def _words(self) -> set[str]:
        """Whatever the copied code may use as the name of an attribute."""
        code = "\n".join(text for kept in self.extract.kept.values() for text in kept.values())
        named = {"Attribute": "attr", "keyword": "arg", "Constant": "value"}
        nodes = (node for node in ast.walk(ast.parse(code)) if type(node).__name__ in named)
        return {str(getattr(node, named[type(node).__name__])) for node in nodes}

    def _arguments(self) -> list[str]:
        assert callable(self.backend.source)
        return read_signature(self.backend.source)[1]

    def script(self, attempt: Attempt) -> Script:
        failure = self.fixture.failure
        assert failure is not None
        read = _EVERY_FIELD if attempt.faithful and self.is_class else self.read
        aims = aims_for(self.cases[-1].inputs, failure, attempt.aimed_queries)
        kinds = {
            "class": self.is_class,
            "writes": self.is_class and hasattr(self.backend.source, "write"),
            "aims": aims and attempt.aimed_queries,
        }
        traits = self.extract.stand_ins | {kind for kind, holds in kinds.items() if holds}
        flags = flags_for(self.order, attempt, self.cases, traits, read)
        wanted, values = fields_for(flags, read), self._values(attempt, flags)

        *earlier, last = self.cases
        facts = [f"FOUND = {literal(self._found(), used=8)}"]
        facts += [
            f"{bucket_name(b)} = {literal(Call('struct', msgspec.structs.asdict(b)))}"
            for b in self.buckets
        ]
        if earlier:
            facts += [
                f"EARLIER = {literal([case.literal(flags, wanted, {}) for case in earlier], used=10)}"
            ]
        if self.buckets:
            facts += ["# The first step of each bucket is what its graph is captured on."]
        facts += [f"CASE = {literal(last.literal(flags, wanted, aims), used=7)}"]

        templates = [
            driver.PREPARE,
            driver.BATCH * self.is_class,
            driver.CUDA_CAPTURE * ({"graphs", "cuda"} <= flags),
            driver.RUN,
            checks.JUDGES.get(failure.check, ""),
            driver.MAIN,
        ]
        prelude = rendered(driver.PRELUDE, flags, values)
        code = "\n\n\n".join(rendered(each, flags, values) for each in templates if each)
        code = re.sub(r"\n +\n", "\n", code)  # where there is nothing to observe
        imports, modules = laid_out(self.extract)
        used = {
            ast.unparse(chain[0])
            for chain in global_references(ast.parse(f"{prelude}\n{code}"), ())
        }
        imports += [(source, name) for name, source in _DRIVER_IMPORTS.items() if name in used]
        tape = [text for module, text in modules.items() if module.loaded is recorder]
        copied = [text for module, text in modules.items() if module.loaded is not recorder]
        sections = [
            f"{_HEADER}\n\n{import_block(imports)}\n\n{prelude}",
            "\n".join(facts),
            "# ---- The code under test\n\n" + "\n\n\n".join(copied) if copied else "",
            *(f"# ---- A stand-in for CUDA graphs on a CPU\n\n{text}" for text in tape),
            f"# ---- The driver\n\n{code}",
        ]
        generated = "generated from a seed" + ", with aimed queries" * ("aims" in flags)
        return Script(
            text="\n\n\n".join(filter(None, sections)) + "\n",
            data="the fixture's exact tensors" if attempt.exact else f"tensors {generated}",
            copied_files=[str(m.path) for m in modules if not m.name.startswith("pagefuzz.")],
            python_path=self._python_path(),
        )

    def _found(self) -> dict[str, object]:
        fixture = self.fixture
        assert fixture.failure is not None
        found: dict[str, object] = {
            "failure": title(
                " ".join(filter(None, (fixture.backend, fixture.version))), fixture.failure
            ),
            "on": f"{fixture.device}, torch {fixture.torch}",
            "in the fixture": list(evidence(fixture, fixture.failure)),
        }
        return found

    def _values(self, attempt: Attempt, flags: set[str]) -> dict[str, object]:
        assert self.fixture.failure is not None
        check, data, supports = (
            self.fixture.failure.check,
            self.fixture.scenario.data,
            self.backend.supports,
        )
        names = [] if self.is_class else self._arguments()
        arguments = {n: Code(driver.ARGUMENTS.get(n, f"case.knobs[{n!r}]")) for n in names}
        return {
            "device": self.order.device,
            "seed": attempt.seed,
            "source": "read" if attempt.exact else "draw",
            "shift": f"{data.logit_shift:g}",
            "gains": {
                "q": 0 if data.queries == "flat" else data.gain,
                "k": 1,
                "v": data.value_scale,
            },
            "channels": "1:" if "shifted" in flags else ":",
            "adapter": self.adapter,
            "call": literal(Call(self.adapter, dict(arguments)), indent=12, used=9),
            "capture": self.capture,
            "lses": "lses = " * (check == "lse"),
            "observe": "\n        ".join(checks.OBSERVATIONS.get(check, ())),
            "check": check,
            "sink": ", sink" * ("sink_logits" in flags),
            "logit_error": f" + {supports.logit_error!r}" * bool(supports.logit_error),
            "tanh_error": supports.tanh_error,
            "lse_slack": LSE_SLACK,
            "timeout": f"{self.order.timeout:g}",
            "runs": self.order.runs,
        }

    def _python_path(self) -> list[str]:
        """Loading an adapter puts its folder, or the current one, on the path. A script has neither."""
        beside = Path(self.extract.adapter.__file__ or "").resolve().parent
        folders = set()
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if file and "." not in name and name not in (*self.extract.modules, "pagefuzz"):
                folders.add(Path(file).resolve().parents[Path(file).stem == "__init__"])
        local = folders & {beside, Path.cwd().resolve()}
        return sorted(
            str(each) for each in local if each.name not in ("site-packages", "dist-packages")
        )


def _place_of(spec: str, source: object) -> tuple[ModuleType, list[str]]:
    """The module that the adapter was loaded from, and its dotted name there."""
    entry = _registry.registered().get(spec)
    location, _, name = (entry.target if entry else spec).rpartition(":")
    if location.endswith(".py"):
        files = {
            vars(m).get("__file__"): m
            for m in list(sys.modules.values())
            if isinstance(m, ModuleType)
        }
        return files[str(Path(location).absolute())], name.split(".")
    if location:
        return sys.modules[location], name.split(".")
    module = sys.modules[source.__module__]
    for name, value in vars(module).items():
        if value is source:
            return module, [name]
    raise UsageError(f"{spec} is no global of {module.__name__}, so its source cannot be copied")
