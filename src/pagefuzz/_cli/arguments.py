"""Every command and flag."""

from argparse import ArgumentParser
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
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(
            name, help=summary, description=summary, epilog=_EXITS, allow_abbrev=False
        )

    _fuzz(command("fuzz", "search for histories on which a backend is wrong"))
    _replay(command("replay", "run saved fixtures again"))
    _device(command("backends", "show which backends run here, and what each takes"))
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
        "try this even where it costs another compile: softcap, sinks",
        choices=_values.OPT_IN_COMPILES,
    )
    _timeout(parser)
    parser.add_argument(
        "--regressions",
        type=Path,
        default=Path("regressions"),
        metavar="DIR",
        help="where fixtures go and the ledger is (default: ./regressions)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results as JSON")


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
