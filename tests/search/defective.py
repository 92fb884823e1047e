"""A right adapter with chosen defects, none of which a plain case meets, and a search of it."""

from functools import reduce
from pathlib import Path

from building import eager, layer, pool, row, scenario

from pagefuzz._search.job import Job
from pagefuzz._search.jobs import run_job
from pagefuzz._search.report import BackendReport
from pagefuzz._settings import Settings
from pagefuzz._store.fixture import Fixture, save_fixture
from pagefuzz._store.ledger import Defect, Ledger
from pagefuzz._worker.messages import Target

SPEC = "defective_kernel.py:attention"
_ADAPTER = """\
import ctypes
import os

import pagefuzz
from pagefuzz.oracle import reference


@pagefuzz.supports(
    head_dims=[32],
    groups=[1, 2],
    max_kv_len=200,
    max_q_len=8,
    max_rows=4,
    max_pool_tokens=2048,
    compiles_on={compiles_on},
    knobs={{"splits": [0, 1]}},
)
def attention(q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale, window, splits):
    rows, lse_error = len(kv_lens), 0
    with open("calls", "a") as calls:
        print(rows, window or 0, file=calls)
    {defects}
    call = (q, k_cache, v_cache, page_table, kv_lens, q_indptr, scale)
    exact = reference(*call, window=window)
    return exact.out.to(q.dtype), exact.lse + lse_error
"""

SHORT_SIGHT = "window = min(window or 40, 40)"
WIDE_WINDOW = "window = window and window + 1"
NARROW_WINDOW = "window = window and max(1, window - 1)"
LAST_KEY_LOST = "kv_lens = kv_lens - ((kv_lens > 128) & (q_indptr.diff() == 1)).int()"
THIRD_PAGE = "page_table = page_table[:, [i - (i == 2) for i in range(page_table.shape[1])]]"
PACKED_PAGES = """\
k_cache, v_cache = (
        each.as_strided(each.shape, each.contiguous().stride()) for each in (k_cache, v_cache)
    )"""
CROWDED_SCALE = "scale *= 1 + (rows > 2)"
CROWDED_ERROR = "assert rows <= 2 or kv_lens.max() < 20, f'no room for {rows} rows'"
WINDOW_ERROR = "assert not window or window < 8 or kv_lens.min() < 20, 'no tile for the window'"
# Not 1, which in a row of one key is also the answer of a kernel that takes no log.
CROWDED_LSE = "lse_error = 0.7 * (rows > 2)"
CROWDED_CRASH = "rows > 2 and os.abort()"
# Canaries behind a backend's own tensors are for GPUs, so this switches them on for later calls.
OVERRUN = """\
from pagefuzz._harness import drive
    was_watched, drive._WATCHED_DEVICES = "cpu" in drive._WATCHED_DEVICES, ("cpu",)
    own = q.new_empty(1)
    was_watched and ctypes.memset(own.data_ptr(), 0, own.itemsize * (1 + rows))"""


def write_adapter(*defects, compiles_on=()):
    source = _ADAPTER.format(defects="\n    ".join(defects), compiles_on=compiles_on)
    Path(SPEC.partition(":")[0]).write_text(source)


def batch(rows, kv_len=3, window=None):
    step = eager(*(row(index, 1, kv_len, [index + 1]) for index in range(rows)))
    return scenario(step, layers=[layer(head_dim=32, window=window)], pools=[pool(page_size=64)])


def known(id, *when, case=None, failure=None, **fields):
    """An entry, with a fixture that is of three rows unless `case` is given."""
    fixture = Fixture(format=1, backend=SPEC, failure=failure, scenario=case or batch(3))
    path = save_fixture(fixture, Path("known")).rename(f"{id}.json").resolve()
    defaults = {"backends": (SPEC,), "checks": ("output",), "fixtures": (str(path),)}
    return Defect(id=id, summary="a known defect", when=when, **defaults | fields)


def search(*defects, ledger=(), examples=40, compiles_on=(), around=None, **settings):
    write_adapter(*defects, compiles_on=compiles_on)
    settings = Settings(seed=1, examples=examples, around=around and "case.toml", **settings)
    job, events = Job(target=Target(SPEC, "cpu"), settings=settings, around=around), []
    run_job(job, Ledger(defects=tuple(ledger)), events.append)
    return reduce(BackendReport.after, events, BackendReport(backend=SPEC))


def calls():
    """(rows, window) of every call that the adapter was given."""
    return [tuple(map(int, line.split())) for line in Path("calls").read_text().splitlines()]


def saved():
    return sorted(map(str, Path("regressions").glob("*")))
