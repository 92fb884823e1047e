"""Every setting, declared once: its key in `[tool.pagefuzz]`, its flags and its help.

Every pytest run imports this, so it must stay light.
"""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_args, get_origin

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from pagefuzz.scenario._features import FEATURES, MAX_CONTEXT
from pagefuzz.scenario._types import CacheDType, DType, OptInCheck, Record
from pagefuzz.scenario._validate import MAX_HEAD_DIM

_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
DTYPE_NAMES = {name: name for name in _SHORT_DTYPES.values()} | _SHORT_DTYPES
CACHE_DTYPE_NAMES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("fp8_e5m2", "e5m2"), "float8_e5m2"),
    "auto": None,
}
DEFAULT_SECONDS = 60.0
DEFAULT_TIMEOUT = 60.0
OPT_IN_COMPILES = (
    *(each.compile_axis for each in FEATURES if each.compile_axis and each.compile_is_opt_in),
    *("page_size", "group"),
)

if TYPE_CHECKING:
    OptInCompile = str
    CacheDTypeName = str
else:
    OptInCompile = Literal[OPT_IN_COMPILES]
    CacheDTypeName = Literal[("auto", "fp8", "fp8_e4m3", "fp8_e5m2", *get_args(CacheDType))]
Seconds = Annotated[float, Meta(gt=0, le=10**12)]
Count = Annotated[int, Meta(ge=1)]
Sizes = Literal["small", "serving"]


class About(NamedTuple):
    """What `--help` and the manual say of a setting."""

    metavar: str
    help: str
    # In words, where the value does not say it.
    default: str = ""
    # Where it differs from the key.
    flag: str = ""
    short_flag: str = ""
    # pytest has `-n` and `-x` of its own.
    in_pytest: bool = True


class BackendSettings(Record, frozen=True, kw_only=True, rename="kebab"):
    """Those that `[tool.pagefuzz]` may also give for one backend alone."""

    time: Annotated[
        Seconds | None,
        About(
            "S",
            "seconds of search, for all backends together or for each pytest test; compiling and "
            "shrinking come on top",
            f"{DEFAULT_SECONDS:g}, or no limit with a number of examples",
        ),
    ] = None
    min_scenarios: Annotated[
        Count,
        About("N", "a search by time goes on until it has checked N scenarios, or is inconclusive"),
    ] = 100
    extra_time: Annotated[
        float,
        Meta(ge=0, le=10**12),
        About("S", "how many seconds past its time a search may take to reach min-scenarios"),
    ] = 300.0
    dtypes: Annotated[
        tuple[DType, ...],
        About("T", "only this dtype", "all, or bfloat16 where each costs a compile", "dtype"),
    ] = ()
    head_dims: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=MAX_HEAD_DIM)], ...],
        About("D", "only this head size", "all, or one where each costs a compile", "head-dim"),
    ] = ()
    compile: Annotated[
        tuple[OptInCompile, ...], About("FEATURE", "try this even where it costs another compile")
    ] = ()
    sizes: Annotated[
        Sizes | None,
        About("KIND", "only scenarios of these sizes", "small ones first, and then both"),
    ] = None
    checks: Annotated[
        tuple[OptInCheck, ...], About("NAME", "also make this opt-in check", flag="check")
    ] = ()


class Settings(BackendSettings, frozen=True, kw_only=True):
    backends: Annotated[
        tuple[str, ...],
        About(
            "SPEC",
            "a registered name, module:object or path/file.py:object",
            "all that run here",
            "backend",
        ),
    ] = ()
    device: Annotated[
        Literal["cpu", "cuda"] | None, About("DEVICE", "where to run", "cuda if there is one")
    ] = None
    examples: Annotated[
        Count | None,
        About(
            "N",
            "check N scenarios, for each backend or pytest test; with a seed, that repeats exactly",
            "no limit",
        ),
    ] = None
    seed: Annotated[
        int | None, About("N", "decides which scenarios are drawn", "a new one, which is printed")
    ] = None
    shard: Annotated[
        str, About("I/N", "job I of a CI matrix of N: each draws other scenarios from one seed")
    ] = "1/1"
    timeout: Annotated[
        Seconds, About("S", "seconds for each 16 steps, after which a scenario counts as hung")
    ] = DEFAULT_TIMEOUT
    model: Annotated[
        str | None,
        About("MODEL", "only the layers of this Hugging Face model: a config.json or a hub id"),
    ] = None
    tensor_parallel_size: Annotated[
        Count | None,
        About("N", "with a model, the heads of one of N ranks", "each of 1, 2, 4, 8 and 16"),
    ] = None
    cache_dtype: Annotated[
        CacheDTypeName | None,
        About("T", "with a model, the dtype of its cache", "auto, which is the model's dtype"),
    ] = None
    page_size: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_CONTEXT)] | None, About("N", "only this page size", "all")
    ] = None
    around: Annotated[str | None, About("FILE", "only scenarios near this incident or fixture")] = (
        None
    )
    sweep: Annotated[
        str | None,
        About(
            "FILE",
            "search each dtype, head size and feature that costs a compile, each for the whole "
            "time; FILE records the progress, so that an interrupted run resumes",
            in_pytest=False,
        ),
    ] = None
    jobs: Annotated[
        Count, About("N", "run N searches side by side", short_flag="-j", in_pytest=False)
    ] = 1
    exitfirst: Annotated[
        bool, About("", "stop at the first finding", short_flag="-x", in_pytest=False)
    ] = False
    regressions: Annotated[str, About("DIR", "the folder of fixtures and the ledger")] = (
        "regressions"
    )
    json: Annotated[str | None, About("FILE", "write the results as JSON")] = None
    report: Annotated[str | None, About("FILE", "write the results as HTML")] = None
    # By backend, the fields of `BackendSettings` that its own table gives.
    by_backend: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict, name="backend")

    def for_backend(self, spec: str) -> "Settings":
        """With that backend's own keys, and with a time unless a number of examples bounds it."""
        own = replace(self, **self.by_backend.get(spec, {}))
        return replace(own, time=own.time or (None if own.examples else DEFAULT_SECONDS))


class Setting(NamedTuple):
    name: str
    key: str
    about: About
    # Of the value, or of each item if it is a list.
    type: Any
    is_list: bool
    default: Any

    @property
    def flag(self) -> str:
        return self.about.flag or self.key

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def help(self) -> str:
        return self.about.help + f": {', '.join(self.choices)}" * bool(self.choices)

    @property
    def default_text(self) -> str:
        value = f"{self.default:g}" if isinstance(self.default, float) else self.default
        return self.about.default or str(value or "")


def declared() -> Iterator[Setting]:
    for field in msgspec.structs.fields(Settings):
        if get_origin(field.type) is Annotated:
            kind, *constraints, about = get_args(field.type)
            is_list = get_origin(kind) is tuple
            if is_list or type(None) in get_args(kind):
                kind = get_args(kind)[0]
            kind = Annotated[kind, *constraints] if constraints else kind
            yield Setting(field.name, field.encode_name, about, kind, is_list, field.default)


def flag_options(setting: Setting) -> dict[str, Any]:
    """For argparse. A flag that is not given is None, so that it leaves the table's value."""
    text = setting.help + f" (default: {setting.default_text})" * bool(setting.default_text)
    if setting.type is bool:
        return {"action": "store_true", "default": None, "help": text}
    options = {"metavar": setting.about.metavar, "help": text}
    options["action"] = "append" if setting.is_list else "store"
    if setting.type == DType:
        return options | {"type": lambda name: DTYPE_NAMES.get(name, name), "choices": DTYPE_NAMES}
    if setting.choices:
        return options | {"choices": setting.choices}
    return options if setting.type is str else options | {"type": parser_of(setting.type)}


def given_flags(arguments: Namespace, prefix: str = "") -> dict[str, Any]:
    values = {name: getattr(arguments, prefix + name, None) for name in Settings.__struct_fields__}
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in values.items()
        if value is not None
    }


def parser_of(kind: Any) -> Callable[[str], Any]:
    """An argparse `type` that checks what the table's reader checks."""
    return partial(_parse, kind)


def _parse(kind: Any, text: str) -> Any:
    plain = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    try:
        return msgspec.convert(plain(text), kind)
    except ValueError as error:
        raise ArgumentTypeError(f"{text!r}: {error}") from None
