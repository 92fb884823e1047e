"""How long a failure that needs a long history takes to shrink, and how large its fixture is.

python benchmarks/shrinking.py
python benchmarks/shrinking.py RequestRing --seed 2 --keep fixtures

Each fault is a condition on all that the backend has served. It starts from the first of the
search's long histories that meets it, so no time goes to finding it.
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pagefuzz import Batch, Layer, Limits, Model, Supports
from pagefuzz.backends import tiled
from pagefuzz.scenario import Scenario, Step

# Operator calls take most of the time, and each tile repeats them.
tiled.MAX_TILES = 1


class Served:
    def __init__(self) -> None:
        self.steps = self.tokens = self.switches = self.resizes = 0
        self.replays, self.stays, self.owners = Counter[Any](), Counter[Any](), Counter[int]()
        # Of the running requests, how many arrived before each.
        self.arrivals: dict[int | None, int] = {}
        self.running: dict[int | None, int] = {}
        self.held: set[tuple[int | None, int]] = set()
        self.bucket: Any = None

    def add(self, step: Step | Batch) -> "Served":
        live = [row for row in step.rows if not row.is_padding]
        self.steps += 1
        self.tokens += sum(row.q_len for row in live)
        self.switches += bool(step.bucket) != bool(self.bucket)
        self.resizes += len(live) != len(self.running)
        self.bucket = step.bucket
        self.replays[step.bucket] += bool(step.bucket)
        self.stays.update(row.request for row in live)
        self.running = {
            row.request: self.arrivals.setdefault(row.request, len(self.arrivals)) for row in live
        }
        held = {(row.request, row.pages[0][-1]) for row in live if row.pages[0]}
        self.owners.update(page for _, page in held - self.held)
        self.held = held
        return self


class Faulty(tiled.Tiled):
    supports = Supports(graphs=True, window=True, scratch_page=True)
    is_wrong: Callable[[Served], bool]

    def __init__(self, model: Model, cache: Mapping[int, Any], limits: Limits) -> None:
        super().__init__(model, cache, limits)
        self.served, self.factor = Served(), torch.ones((), device=model.device)

    def plan(self, batch: Batch) -> None:
        super().plan(batch)
        is_wrong = not batch.is_capture and type(self).is_wrong(self.served.add(batch))
        self.factor.fill_(-1 if is_wrong else 1)

    def attend(self, layer: Layer, q: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().attend(layer, q, out)
        return out.mul_(self.factor), lse


def _spread(served: Served) -> int:
    return max(served.running.values()) - min(served.running.values())


FAULTS: dict[str, Callable[[Served], bool]] = {
    "StepCounter": lambda s: s.steps > 2048,
    "TokenCounter": lambda s: s.tokens > 2**14,
    "ReplaysOfOneGraph": lambda s: s.replays[s.bucket] > 512,
    "EagerAndGraphInTurn": lambda s: s.switches > 128,
    "BatchResized": lambda s: s.resizes > 256,
    "RequestRing": lambda s: _spread(s) >= 256,
    "LongStayInACrowd": lambda s: len(s.running) > 16 and max(map(s.stays.get, s.running)) > 512,
    "PageOftenReused": lambda s: any(s.owners[page] > 16 for _, page in s.held),
}
globals().update({name: type(name, (Faulty,), {"is_wrong": f}) for name, f in FAULTS.items()})


def first_history(name: str, seed: int) -> Scenario:
    from pagefuzz.strategies._costs import BUDGETS
    from pagefuzz.strategies._scenarios import seeded_scenarios
    from pagefuzz.strategies._sizes import LONG

    drawn = seeded_scenarios(str(seed), Faulty.supports, BUDGETS["cpu"], tier=LONG)
    for history in islice(drawn, 60):
        if any(map(FAULTS[name], map(Served().add, history.steps))):
            return history
    raise SystemExit(f"no history of seed {seed} meets {name}")


def measure(name: str, seed: int, folder: Path) -> str:
    from pagefuzz._store.fixture import Fixture, load_fixture, save_fixture

    history = first_history(name, seed)
    start = save_fixture(Fixture(format=1, scenario=history), folder / "histories")
    shrunk = Path(tempfile.mkdtemp(prefix=name, dir=folder))
    command = [sys.executable, "-m", "pagefuzz", "shrink", start, "--regressions", shrunk]
    command += ["--backend", f"{__file__}:{name}", "--device", "cpu"]
    started = time.monotonic()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 1:
        raise SystemExit(f"{name}:\n{done.stdout}{done.stderr}")
    seconds, (path,) = time.monotonic() - started, shrunk.glob("*.json")
    steps = len(history.steps), len(load_fixture(path).scenario.steps)
    return f"{name:20} {steps[0]:6} {steps[1]:6} {seconds:8.0f} {path.stat().st_size:9,}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help=f"default: {', '.join(FAULTS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the fixtures")
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(unknown)}")
    print(f"{'fault':20} {'steps':>6} {'shrunk':>6} {'seconds':>8} {'bytes':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.faults or FAULTS:
            print(measure(name, arguments.seed, arguments.keep or Path(folder)), flush=True)


if __name__ == "__main__":
    main()
