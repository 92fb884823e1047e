"""Scripts for the shipped adapters, with stand-ins for libraries that need a GPU."""

import builtins
import symtable

import pytest
from absent_libraries import ADAPTER_MODULES, stand_ins  # noqa: F401
from building import layer
from msgspec.structs import replace
from scripting import GRAPHS, ONE_CALL, writer_for

from pagefuzz._repro.order import ATTEMPTS
from pagefuzz._verdict import Failure
from pagefuzz.backends._registry import registered

ENTRIES = {
    name: entry
    for name, entry in registered().items()
    if entry.target.startswith("pagefuzz.") and entry.distribution not in ("pagefuzz", "torch")
    # Scripts do not run an indexer.
    if ".indexer:" not in entry.target
}
FP8_CALL = replace(ONE_CALL, layers=(layer(cache_dtype="float8_e4m3fn", alibi=(0.5, 0.25)),))


def undefined_names(text):
    top = symtable.symtable(text, "repro.py", "exec")
    tables, used = [top], set()
    for table in tables:
        tables += table.get_children()
        used |= {each.get_name() for each in table.get_symbols() if each.is_global()}
    defined = {each.get_name() for each in top.get_symbols() if each.is_local()}
    return used - defined - set(dir(builtins))


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("spec", ENTRIES)
def test_a_script_defines_every_name_that_it_uses(spec):
    if ENTRIES[spec].target.startswith(ADAPTER_MODULES[1:]):
        pytest.importorskip("triton")
    for case in (FP8_CALL, GRAPHS):
        writer = writer_for(spec, case, Failure(check="output", message="wrong"), device="cuda")
        text = writer.script(ATTEMPTS[0]).text
        assert undefined_names(text) == set()
        assert "Supports(" not in text
        assert ("torch.cuda.CUDAGraph()" in text) == (case is GRAPHS)
