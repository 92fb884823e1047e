"""Runs the adapter on a few plain inputs, and writes down the run that shows the failure best."""

import keyword
import re
import sys
from contextlib import ExitStack
from functools import partial
from itertools import product
from textwrap import wrap
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from torch import Tensor

from pagefuzz._data.inputs import Inputs
from pagefuzz._errors import UsageError
from pagefuzz._harness.backend_code import BackendRaised, backend_code
from pagefuzz._harness.staging import Stage
from pagefuzz._report.text import printable
from pagefuzz._repro.adapter import Adapter
from pagefuzz._repro.cutter.layout import import_block, laid_out
from pagefuzz._repro.cutter.modules import Import
from pagefuzz._repro.order import Order, Script
from pagefuzz._repro.script import HEADER, environment, found
from pagefuzz._repro.short.parts import NAMES, Parts
from pagefuzz._repro.short.statements import written
from pagefuzz._repro.short.tracing import Library, Statement, Trace, stand_in
from pagefuzz.backends._function import CORE_ARGUMENTS, ORACLE_ARGUMENTS, FunctionAdapter
from pagefuzz.backends._protocol import KVCache, Limits, Model
from pagefuzz.backends._scaled import ScaledKVCache
from pagefuzz.oracle import reference

# An error of this many times the tolerance is plain to a reader, so no other data is tried.
_PLAINLY_WRONG = 10
# An error of this many times the largest answer comes from no arithmetic on these inputs.
_JUNK = 100
_SCALED = ("int8", "float8_e4m3fn")
_NAN_IF_UNWRITTEN = 'torch.set_deterministic_debug_mode("warn")  # torch.empty() then returns NaN'
_SLACK = ("logit_error", "tanh_error", "rounded_sum", "roundings")
_NOT_LIBRARIES = {"torch", "triton", "numpy", "msgspec", *sys.stdlib_module_names}


class Shown(NamedTuple):
    # The error as a share of the tolerance.
    excess: float
    sections: list[list[str]]
    says: str | None = None


def scripts(order: Order) -> list[Script]:
    """This runs the backend. It raises UsageError, with the reason, if there is no short script."""
    with torch.no_grad():
        return [ShortWriter(order).script()]


class ShortWriter:
    def __init__(self, order: Order) -> None:
        self.order, self.failure = order, order.failure
        self.adapter = Adapter(order.spec, faithful=False, reserved=NAMES[1:])
        if hasattr(self.adapter.source, "allocate_caches"):
            raise UsageError("the adapter owns its cache")
        layers, (pool,) = order.fixture.scenario.layers, order.fixture.scenario.pools
        if any(x.cp_size for x in layers):
            raise UsageError("the cache is dealt out over ranks")
        is_plain = (pool.storage, pool.layout) == ("separate", "NHD")
        if any(x.token_scales not in (None, *_SCALED * is_plain) for x in layers):
            raise UsageError("the cache has 4-bit numbers, block scales or packed scales")
        if any(x.head_scales for x in layers):
            raise UsageError("the cache has scales for each KV head")
        if any(x.rotary for x in layers):
            raise UsageError("the backend rotates its queries and keys")
        if self.adapter.supports.fp8_queries and any(x.cache_dtype for x in layers):
            raise UsageError("the backend quantizes its queries")
        self.stage = Stage(Inputs(order.fixture.scenario, torch.device(order.device)))
        self.parts = Parts(self.stage, self.failure)
        self.staged = self.stage.steps[0]
        self.staged.refresh()

    def script(self) -> Script:
        best, reason = None, "random data does not show the failure"
        # A slight error in place of a large one may have another cause.
        least = max(1.0, min(4.0, (self.failure.ratio or 0) / 8))
        # A write would choose other token scales than the script's.
        writes = hasattr(self.adapter.source, "write") and not self.parts.layer.token_scales
        appends = (False, True) if writes else (False,)
        for is_appending, inputs in product(appends, self.parts.inputs()):
            try:
                shown = self._tried([*inputs, *(self.parts.new_tokens() if is_appending else ())])
            except UsageError as unfit:
                reason = str(unfit)
                continue
            if shown.excess > (best.excess if best else least):
                best = shown
            if best and best.excess >= _PLAINLY_WRONG:
                break
        if best is None:
            raise UsageError(reason)
        return self._assembled(best)

    def _tried(self, inputs: list[str]) -> Shown:
        parts, values = self.parts, dict[str, Any](torch=torch)
        exec("\n".join(inputs), values)
        tensors = {name: each for name, each in values.items() if torch.is_tensor(each)}
        trace = Trace(tensors, self.stage.device)
        if self.failure.check == "error":
            try:
                self._run(trace, values)
            except Exception as error:
                is_same = self.failure.message.partition(":")[0] == type(error).__name__
                if is_same and trace.raised_in_library:
                    return Shown(torch.inf, [inputs, self._calls(trace)])
                raise UsageError(f"the adapter raised {error!r} on its way there") from None
            return Shown(0, [])

        exact, bound = self._oracle(values)
        try:
            with backend_code():
                got = self._run(trace, values)
        except BackendRaised as raised:
            cause = raised.__cause__
            raise UsageError(f"the adapter's calls could not be recorded: {cause}") from None
        if got is None or not trace.library_calls:
            raise UsageError("the adapter is a class that calls no library")
        code = trace.source(got, "lse" if self.failure.check == "lse" else "result")
        trace.statements.append(Statement([], f"got = {code}{parts.of_row}.cpu().double()", True))
        values["got"] = got[parts.tokens].cpu().double()
        if values["got"].isnan().any() and not parts.scenario.nan_free_pages:
            inputs = [_NAN_IF_UNWRITTEN, *inputs]

        expected = list(parts.reference())
        exec("\n".join(expected), values)
        if not ((values["expected"] - exact).abs() <= bound / 100).all():
            raise UsageError("its reference has no lines for one of the case's features")
        # Rounded up, so that a right kernel passes.
        tolerance = float(f"{1.06 * float(bound.max()):.2g}")
        comparison = list(parts.comparison(tolerance))
        try:
            exec("\n".join(comparison), values)
        except SystemExit as stop:
            sections = [inputs, self._calls(trace), expected, comparison]
            worst, says = float(values["error"].max()), f"{stop}\n"
            if worst > _JUNK * float(exact.abs().max() + 1):
                # Unwritten memory differs from run to run, so only the query and head must match.
                says = says[: says.rindex(",", 0, says.index("): got")) + 1]
            return Shown(worst / tolerance, sections, says)
        return Shown(0, [])

    def _setting(self, values: dict[str, Any]) -> tuple[Model, dict[int, KVCache], Limits]:
        layer, stage = self.parts.layer, self.stage
        cache: Any = KVCache(values["k_cache"], values["v_cache"])
        if layer.token_scales:
            cache = ScaledKVCache(layer, self.parts.pool, values["q"].dtype, stage.device)
            cache.k, cache.v = values["k_cache"], values["v_cache"]
            cache.k_scale_cache, cache.v_scale_cache = (values[f"{x}_scale_cache"] for x in "kv")
        return stage.model(self.adapter.supports), {layer.id: cache}, stage.limits()

    def _oracle(self, values: dict[str, Any]) -> tuple[Tensor, Tensor]:
        names = [*CORE_ARGUMENTS, *ORACLE_ARGUMENTS]
        given = FunctionAdapter(lambda: None, names, *self._setting(values))
        given.plan(self.staged.batch)
        slack = {name: getattr(self.adapter.supports, name) for name in _SLACK}
        arguments = given.arguments(self.parts.layer, values["q"], values["out"])
        for half in "kv" if self.parts.layer.token_scales else "":
            real = values[f"{half}_cache"].float() * values[f"{half}_scale_cache"][..., None]
            arguments[f"{half}_cache"] = real.to(values["q"].dtype)
        answer = reference(**arguments, **slack)
        exact, bound = answer[self.failure.check == "lse" :: 2]
        return exact[self.parts.tokens].cpu(), bound[self.parts.tokens].cpu()

    def _run(self, trace: Trace, values: dict[str, Any]) -> Tensor | None:
        """Returns the tensor that failed its check."""
        adapter, layer, factory = self.adapter, self.parts.layer, self.adapter.source
        setting = self._setting(values)
        with ExitStack() as undo:
            if adapter.is_class:
                for _, name, namespace, own in self._library_imports():
                    target = stand_in(trace, namespace[own], name)
                    undo.enter_context(patch.dict(namespace, {own: target}))
            else:
                # A function is short and plain already, so the script calls a copy of it.
                function = Library(trace, adapter.source, adapter.expression)
                factory = partial(FunctionAdapter, function, adapter.arguments)
            undo.enter_context(trace)
            running = factory(*setting)
            running.plan(self.staged.batch)
            if "k_new" in values:
                running.write(layer, values["k_new"], values["v_new"])
            result = running.attend(layer, values["q"], values["out"])
        out, lse = result if isinstance(result, tuple | list) else (result, None)
        out = values["out"] if out is None or self.failure.origin == "out" else out
        return cast(Tensor | None, lse if self.failure.check == "lse" else out)

    def _library_imports(self) -> list[tuple[Import, str, dict[str, Any], str]]:
        """Each with the script's name for it, and with the adapter's globals and its name there."""
        extract, imports = self.adapter.extract, []
        for source, name, module, _ in extract.imports:
            if source.package not in _NOT_LIBRARIES and name != "*":
                own = next(x for x, all in module.imports.items() if source in dict(all))
                imports.append((source, name, vars(module.loaded), own))
        for module, kept in extract.kept.items():
            for own, source, statement in module.guarded:
                is_library = statement in kept and source.package not in _NOT_LIBRARIES
                # Of several alternatives, the one that was taken.
                loaded = sys.modules.get(source.identity[0])
                value = getattr(loaded, source.member, None) if source.member else loaded
                if is_library and value is not None and value is vars(module.loaded).get(own):
                    imports.append((source, own, vars(module.loaded), own))
        return imports

    def _calls(self, trace: Trace) -> list[str]:
        # `lse` is free, since the reference does not use it.
        taken = {*NAMES, *self.adapter.extract.owners, *keyword.kwlist} - {"lse"}
        return list(written(trace.statements, trace.names, taken, self.failure.check == "error"))

    def _assembled(self, shown: Shown) -> Script:
        inputs, *rest = shown.sections
        later = "\n".join(line for section in rest for line in section)
        words = set(re.findall(r"\b\w+\b(?!=)", later))
        # Inputs that nothing turned out to need.
        inputs = [x for x in inputs if x.split()[0] not in {"out", "i32"} - words]
        imports, code = laid_out(self.adapter.extract)
        if self.adapter.is_class:
            imports, code = [each[:2] for each in self._library_imports() if each[1] in words], {}
        imports.append((Import("torch", binds_root=True), "torch"))
        comments = (f"# {x}" for line in found(self.order) for x in wrap(printable(line), 98))
        head = "\n\n".join([HEADER, "\n".join(comments), import_block(imports, environment())])
        body = "\n\n".join("\n".join(each) for each in [inputs, *rest]) + '\nprint("passed")\n'
        return Script(
            text=("\n\n\n" if code else "\n\n").join([head, *code.values(), body]),
            data="random tensors",
            copied_files=self.adapter.files_of(code),
            python_path=self.adapter.python_path(),
            versions=self.adapter.versions(),
            says=shown.says,
        )
