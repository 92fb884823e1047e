"""What `pagefuzz backends` prints: who runs here, then what each of those takes."""

import math
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from io import StringIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pagefuzz._errors import ToolError, UsageError
from pagefuzz._report.text import printable
from pagefuzz._search.coverage import missing_kinds
from pagefuzz._worker.messages import BackendInfo, Unavailable
from pagefuzz.scenario import Supports
from pagefuzz.scenario._features import FEATURES, Feature

Loading = BackendInfo | Unavailable | UsageError | ToolError

_WIDTH = 100
_SHORT_NAMES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float8_e4m3fnuz": "e4m3fnuz",
    "nan_free_pages": "NaN in free pages",
    "nan_tails": "NaN in tails",
    "negative_entries": "-1 entries",
}


def _yes(taken: bool) -> str:
    return "yes" if taken else "-"


def _listed(values: Iterable[object]) -> str:
    return ", ".join(_SHORT_NAMES.get(str(value), str(value)) for value in values) or "-"


def _sizes(sizes: Collection[int] | None) -> str:
    if isinstance(sizes, range) and len(sizes) > 3:
        return f"{sizes[0]}-{sizes[-1]}" + f" by {sizes.step}" * (sizes.step > 1)
    return "any" if sizes is None else ",".join(map(str, sizes)) or "-"


def _pairs(pairs: Iterable[tuple[int, int]]) -> str:
    return _listed(f"{k}/{v}" for k, v in pairs)


def _taken(feature: Feature, supports: Supports) -> str:
    declared = getattr(supports, feature.switch)
    if not feature.kinds:
        return _yes(declared)
    return "any" if declared and not missing_kinds(feature, supports) else _listed(declared)


def _queries(supports: Supports) -> str:
    if supports.max_q_len == 1:
        return "1"
    limit = f"1-{supports.max_q_len}" if supports.max_q_len else "any"
    return limit + ", alike" * supports.uniform_q_len


def _padding(supports: Supports) -> str:
    kinds = [*supports.padding, *["tokens"] * supports.padding_tokens]
    takes_all = supports.padding_tokens and supports.padding == Supports().padding
    return "all" if takes_all else _listed(kinds)


# Those that are on or off. Those that list kinds or sizes are in the next table.
# The line has no room for these, which are listed with the other fields.
_NO_ROOM = ("cp_size", "head_scales")
_SWITCHED = [
    x for x in FEATURES if getattr(Supports(), x.switch) is False and x.field not in _NO_ROOM
]
_WITH_KINDS = [each for each in FEATURES if each.kinds]
_TABLES: list[dict[str, Callable[[Supports], str]]] = [
    {
        "graphs": lambda supports: _yes(supports.graphs),
        **{
            each.plural.replace(" ", "\n").replace("-", "-\n"): partial(_taken, each)
            for each in _SWITCHED
        },
    },
    {
        **{each.plural: partial(_taken, each) for each in _WITH_KINDS},
        "unequal QK/V sizes": lambda supports: _pairs(supports.head_dim_pairs),
        "latent caches": lambda supports: _pairs(supports.latent_dims),
    },
    {
        "dtypes": lambda supports: _listed(supports.dtypes),
        "head sizes": lambda supports: _sizes(supports.head_dims),
        "page sizes": lambda supports: _sizes(supports.page_sizes),
        "groups": lambda supports: _sizes(supports.groups),
        "queries": _queries,
    },
    {"padding": _padding, "junk tolerated": lambda supports: _listed(supports.tolerates)},
]
# Every other field of `Supports` is listed where it differs from its default.
_FIELDS_IN_TABLES = {
    *(each.switch for each in (*_SWITCHED, *_WITH_KINDS)),
    *("devices", "graphs", "head_dim_pairs", "latent_dims"),
    *("dtypes", "head_dims", "page_sizes", "groups", "max_q_len", "uniform_q_len"),
    *("padding", "padding_tokens", "tolerates"),
}


def backends_text(loadings: Mapping[str, Loading]) -> str:
    taken = {name: it.supports for name, it in loadings.items() if isinstance(it, BackendInfo)}
    parts = [_table(["runs here"], {name: [_status(name, it)] for name, it in loadings.items()})]
    others = {"slack, knobs and other limits": lambda it: "; ".join(_other_fields(it)) or "-"}
    for columns in [*_TABLES, others]:
        rows = {name: [cell(it) for cell in columns.values()] for name, it in taken.items()}
        # The table of features has every backend. The others are shorter without blank rows.
        if columns is not _TABLES[0]:
            rows = {name: cells for name, cells in rows.items() if set(cells) != {"-"}}
        if rows:
            parts.append(_table(columns, rows))
    return "\n\n".join(parts)


def _status(name: str, loading: Loading) -> str:
    if isinstance(loading, BackendInfo):
        return (
            f"yes: {f'version {loading.version}, ' * bool(loading.version)}on {loading.device_name}"
        )
    if isinstance(loading, Unavailable):
        return f"no: {loading}"
    # Between these two lines lies a traceback, which `fuzz --backend NAME` shows.
    first, *rest = str(loading).removeprefix(name).lstrip(": ").splitlines()
    return f"broken: {first} {rest[-1]}" if rest and first.endswith(":") else f"broken: {first}"


def _other_fields(supports: Supports) -> Iterator[str]:
    defaults = Supports()
    for name in (field.name for field in fields(supports)):
        value = getattr(supports, name)
        if name in _FIELDS_IN_TABLES or value == getattr(defaults, name):
            continue
        if name == "knobs":
            yield from (f"knob {knob}={_sizes(values)}" for knob, values in value.items())
        elif name == "limits_with":
            yield from (f"{switch} only with some {', '.join(it)}" for switch, it in value.items())
        elif isinstance(value, float) and math.log2(value).is_integer():
            yield f"{name}=2^{math.log2(value):.0f}"
        else:
            yield f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"


def _table(headers: Iterable[str], rows: Mapping[str, Sequence[str]]) -> str:
    return table_text(["backend", *headers], [(name, *cells) for name, cells in rows.items()])


def table_text(headers: Sequence[str], rows: Iterable[Sequence[str]], unbroken: int = 1) -> str:
    """The first `unbroken` columns are never wrapped."""
    columns = [Column(header, no_wrap=True, max_width=40) for header in headers[:unbroken]]
    columns += [Column(header, overflow="fold") for header in headers[unbroken:]]
    # Many columns are of single words, and must fit a line.
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=len(columns) > 8)
    for cells in rows:
        table.add_row(*(Text(printable(cell)) for cell in cells))
    text, width = StringIO(), shutil.get_terminal_size((_WIDTH, 0)).columns
    Console(file=text, width=min(width, _WIDTH), color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
