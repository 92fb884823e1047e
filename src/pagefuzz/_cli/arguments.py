"""Every command and flag."""

from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pagefuzz import _values

_EXITS = (
    "Exit 0: checked and clean. 1: a finding. 2: an error, or nothing checked. 130: interrupted."
)
_SPEC = "a registered name, module:object or path/file.py:object"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="pagefuzz",
        description="A differential fuzzer for paged-KV attention.",
        epilog=_EXITS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pagefuzz {version('pagefuzz')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=_EXITS, allow_abbrev=False
        )

    _fuzz(command("fuzz", "search for histories on which a backend is wrong"))
    _replay(command("replay", "run saved fixtures again"))
    _shrink(command("shrink", "shrink a failing incident or fixture, and save the result"))
    _repro(command("repro", "write a standalone script that shows a fixture's failure"))
    _backends(command("backends", "show which backends run here, and what each takes"))
    _selftest(command("selftest", "measure the search on planted faults, beside a fixed grid"))
    new = command("new", "write a working adapter and its test, to start from")
    new.add_argument("name", metavar="NAME", help="a module name, such as my_kernel")
    return parser


def _repeated(parser: ArgumentParser, flag: str, metavar: str, summary: str, **more: Any) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=summary, **more)


def _device(parser: ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")


def _timeout(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=_values.seconds,
        default=_values.DEFAULT_TIMEOUT,
        metavar="S",
        help="when a scenario counts as hung (default: %(default)g)",
    )


def _regressions(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--regressions",
        type=Path,
        default=Path("regressions"),
        metavar="DIR",
        help="where fixtures go and the ledger is (default: ./regressions)",
    )


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")


def _fuzz(parser: ArgumentParser) -> None:
    _repeated(parser, "--backend", "SPEC", f"{_SPEC} (default: all that run here)")
    _device(parser)
    parser.add_argument(
        "--time",
        type=_values.seconds,
        metavar="S",
        help=f"seconds of search over all backends (default: {_values.DEFAULT_SECONDS:g}); "
        "compiling and shrinking come on top",
    )
    parser.add_argument(
        "--examples",
        type=_values.positive,
        metavar="N",
        help="stop after N scenarios a backend; with --seed, a run that repeats exactly",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="default: a new one, which is printed"
    )
    _repeated(parser, "--dtype", "T", "only this dtype: float16, bfloat16", type=_values.dtype)
    _repeated(parser, "--head-dim", "D", "only this head size", type=_values.head_dim)
    _repeated(
        parser,
        "--compile",
        "FEATURE",
        "try this even where it costs another compile: %(choices)s",
        choices=_values.OPT_IN_COMPILES,
    )
    _repeated(parser, "--check", "NAME", "also check %(choices)s", choices=_values.OPT_IN_CHECKS)
    _timeout(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="only the layers of this Hugging Face config.json",
    )
    source.add_argument(
        "--around", type=Path, metavar="FILE", help="only histories near this incident or fixture"
    )
    parser.add_argument(
        "-j",
        "--jobs",
        type=_values.positive,
        default=1,
        metavar="N",
        help="run N searches side by side (default: 1)",
    )
    parser.add_argument(
        "--shard",
        type=_values.shard,
        default="1/1",
        metavar="I/N",
        help="job I of a CI matrix of N: each tries other scenarios under one seed",
    )
    _regressions(parser)
    _json(parser)
    parser.add_argument("--report", type=Path, metavar="FILE", help="write the results as HTML")


def _replay(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="files or folders (default: ./regressions)",
    )
    _repeated(parser, "--backend", "SPEC", f"{_SPEC} (default: each fixture's own)")
    _device(parser)
    _timeout(parser)
    parser.add_argument(
        "--in-process", action="store_true", help="no child process, for pdb and compute-sanitizer"
    )


def _one_case(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="FIXTURE", help="a fixture or an incident")
    parser.add_argument("--backend", metavar="SPEC", help=f"{_SPEC} (default: the file's own)")
    _device(parser)
    _timeout(parser)


def _shrink(parser: ArgumentParser) -> None:
    _one_case(parser)
    _regressions(parser)


def _repro(parser: ArgumentParser) -> None:
    _one_case(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: ./repro_<the fixture's name>.py"
    )


def _backends(parser: ArgumentParser) -> None:
    _repeated(parser, "--backend", "SPEC", f"{_SPEC} (default: all)")
    _device(parser)
    parser.add_argument(
        "--edges",
        action="store_true",
        help="run small cases just outside what each declares: is it refused, right or wrong?",
    )
    _repeated(
        parser,
        "--compile",
        "AXIS",
        "with --edges, try this even where it costs another compile: %(choices)s",
        choices=("dtype", "head_dim", "window", *_values.OPT_IN_COMPILES),
    )
    _timeout(parser)
    _regressions(parser)


def _selftest(parser: ArgumentParser) -> None:
    _repeated(parser, "--only", "NAME", "only planted backends whose name contains this")
    _repeated(parser, "--seed", "N", "search with this seed; repeat it for more", type=int)
    _device(parser)
    parser.add_argument(
        "--time",
        type=_values.seconds,
        default=30.0,
        metavar="S",
        help="seconds of search before a fault counts as missed (default: %(default)g)",
    )
    parser.add_argument(
        "--examples",
        type=_values.positive,
        default=300,
        metavar="N",
        help="scenarios for each correct backend and seed (default: %(default)d)",
    )
    _json(parser)
