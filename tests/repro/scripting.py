"""Writes scripts and runs them in this process, which saves importing torch for each."""

import sys
import traceback
from pathlib import Path
from types import ModuleType

import torch
from building import eager, layer, pool, replay, row, scenario

from pagefuzz._harness.run import run_scenario
from pagefuzz._repro.order import ATTEMPTS, Order
from pagefuzz._repro.proof import Ending, shown_by
from pagefuzz._repro.script import Writer
from pagefuzz._store.fixture import Fixture
from pagefuzz.backends._loading import load

ADAPTERS = Path(__file__).with_name("fake_adapters.py")
FUNCTION, CLASS = f"{ADAPTERS}:attention", f"{ADAPTERS}:Engine"

ONE_CALL = scenario(eager(row(0, 2, 7, [5, 2]), row(1, 1, 3, [9])))
LONG = scenario(
    eager(row(0, 1, 4097, range(1, 258))),
    layers=[layer(q_heads=32, head_dim=64)],
    pools=[pool(16, 258)],
)
LAYERS = [layer(window=3), layer(id=1, kv_heads=0), layer(id=3, q_heads=4, kv_heads=2, pool=1)]
POOLS = [pool(layout="HND", storage="interleaved"), pool(8, 5)]
FIRST, SECOND = row(4, 2, 6, [5, 2], [1]), row(4, 1, 7, [5, 2], [1])
STEPS = scenario(eager(FIRST), eager(SECOND, row(7, 3, 5, [9, 1], [3])), layers=LAYERS, pools=POOLS)
GRAPHS = scenario(
    eager(FIRST),
    replay(SECOND, row(7, 1, 5, [9, 1], [3])),
    replay(row(4, 1, 8, [5, 2], [1]), row(None, 1, 1, [0], [0])),
    layers=LAYERS,
    pools=POOLS,
    fused_qkv=True,
    overlap=True,
)


def assert_fails_until_fixed(writer, monkeypatch, attempt=ATTEMPTS[0]):
    script = writer.script(attempt)
    ending = execute(script)
    assert shown_by(ending, writer.failure), ending.output
    monkeypatch.delenv("DEFECT")
    assert execute(script).output == ""
    return script


def failure_of(spec, case):
    backend = load(spec)
    return run_scenario(backend.factory, backend.supports, case, torch.device("cpu")).failures[0]


def writer_for(spec, case, failure=None, *, device="cpu", runs=1, timeout=60, **fields):
    failure = failure or failure_of(spec, case)
    fixture = Fixture(format=1, backend=spec, failure=failure, scenario=case, **fields)
    return Writer(Order(spec=spec, fixture=fixture, device=device, timeout=timeout, runs=runs))


def execute(script):
    """With pagefuzz, msgspec and numpy out of its reach."""
    module = ModuleType("__main__")

    def importer(name, *arguments, **options):
        assert name.partition(".")[0] not in ("pagefuzz", "msgspec", "numpy"), name
        return __import__(name, *arguments, **options)

    module.__builtins__ = vars(sys.modules["builtins"]) | {"__import__": importer}
    mode, main = torch.get_deterministic_debug_mode(), sys.modules["__main__"]
    try:
        sys.modules["__main__"] = module
        exec(compile(script.text, "repro.py", "exec"), vars(module))
    except SystemExit as stop:
        return Ending(1, str(stop))
    except Exception:
        return Ending(1, traceback.format_exc())
    finally:
        torch.set_deterministic_debug_mode(mode)
        sys.modules["__main__"] = main
    return Ending(0, "")
