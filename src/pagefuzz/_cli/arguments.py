"""Every command and flag."""

import sys
from argparse import ArgumentParser
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pagefuzz._settings import Count, Seconds, declared, flag_options, parser_of
from pagefuzz.scenario._supports import COMPILE_AXES

_EXITS = (
    "Exit 0: checked and clean. 1: a finding. 2: an error, or too little checked to say. "
    "130: interrupted."
)
_SETTINGS = {each.name: each for each in declared()}
_SPEC = _SETTINGS["backends"].help
_ENGINE = "vllm, sglang, transformers, module:Class or path/file.py:Class"
_OF_ENGINES = (
    *("model", "time", "min_scenarios", "extra_time", "examples", "seed", "shard", "timeout"),
    *("exitfirst", "regressions", "json"),
)


class _Parser(ArgumentParser):
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """What follows `engine ... --` is the engine's, which argparse would mix with ours."""
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if words[:1] == ["engine"] and "--" in words else len(words)
        arguments, unknown = self.parse_known_args(words[:end], namespace)
        if unknown:
            hint = "; the engine's own flags go after --" * (words[0] == "engine")
            self.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        arguments.engine_flags = tuple(words[end + 1 :])
        return arguments


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="pagefuzz",
        description="A differential fuzzer for paged-KV attention. Flags override the table "
        "[tool.pagefuzz] in ./pyproject.toml.",
        epilog=_EXITS,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pagefuzz {version('pagefuzz')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *settings: str) -> ArgumentParser:
        parser = commands.add_parser(
            name, help=summary, description=summary, epilog=_EXITS, allow_abbrev=False
        )
        for each in map(_SETTINGS.__getitem__, settings):
            flags = filter(None, (each.about.short_flag, f"--{each.flag}"))
            parser.add_argument(*flags, dest=each.name, **flag_options(each))
        return parser

    running = ("device", "timeout")
    everything = sorted(_SETTINGS, key=lambda name: name != "backends")
    command("fuzz", "search for histories on which a backend is wrong", *everything)
    shared = (x for x in _SETTINGS if x not in ("backends", "sweep", "jobs", "report"))
    summary = "run the same scenarios on an old and a new backend, and say what changed"
    _compare(command("compare", summary, *shared))
    summary = "search for requests on which a whole engine's attention is wrong"
    _engine(command("engine", summary, *_OF_ENGINES))
    _replay(command("replay", "run saved fixtures again", *running))
    summary = "shrink a failing incident or fixture, and save the result"
    _one_case(command("shrink", summary, *running, "regressions"))
    _repro(command("repro", "write a standalone script and a bug report for a failure", *running))
    summary = "show which backends run here, and what each takes"
    _backends(command("backends", summary, *running, "regressions"))
    summary = "measure the search on planted faults, beside a fixed grid"
    _selftest(command("selftest", summary, "device", "json"))
    new = command("new", "write a working adapter and its test, to start from")
    new.add_argument("name", metavar="NAME", help="a module name, such as my_kernel")
    return parser


def _repeated(parser: ArgumentParser, flag: str, metavar: str, summary: str, **more: Any) -> None:
    parser.add_argument(flag, action="append", default=[], metavar=metavar, help=summary, **more)


def _compare(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=_SPEC)
    parser.add_argument("new", metavar="NEW", nargs="?", help="the same (default: OLD)")
    for side in ("old", "new"):
        parser.add_argument(
            f"--{side}-python",
            metavar="PYTHON",
            help=f"run the {side} side under this interpreter or environment (default: this one)",
        )


def _engine(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s ENGINE [options] [-- the engine's own flags]"
    parser.add_argument("engine", metavar="ENGINE", help=_ENGINE)


def _replay(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="files or folders (default: the regressions folder)",
    )
    _repeated(parser, "--backend", "SPEC", f"{_SPEC} (default: each fixture's own)")
    parser.add_argument("--engine", help=f"for saved workloads: {_ENGINE} (default: their own)")
    parser.add_argument(
        "--in-process", action="store_true", help="no child process, for pdb and compute-sanitizer"
    )


def _one_case(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="FIXTURE", help="a fixture or an incident")
    parser.add_argument("--backend", metavar="SPEC", help=f"{_SPEC} (default: the file's own)")


def _repro(parser: ArgumentParser) -> None:
    _one_case(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="default: ./repro_<the fixture's name>.py"
    )


def _backends(parser: ArgumentParser) -> None:
    _repeated(parser, "--backend", "SPEC", f"{_SPEC} (default: all)")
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
        dest="axes",
        choices=[axis for axis in COMPILE_AXES if axis != "shapes"],
    )


def _selftest(parser: ArgumentParser) -> None:
    _repeated(parser, "--only", "NAME", "only planted backends whose name contains this")
    _repeated(parser, "--seed", "N", "search with this seed; repeat it for more", type=int)
    parser.add_argument(
        "--time",
        type=parser_of(Seconds),
        default=30.0,
        metavar="S",
        help="seconds of search before a fault counts as missed (default: %(default)g)",
    )
    parser.add_argument(
        "--examples",
        type=parser_of(Count),
        default=300,
        metavar="N",
        help="scenarios for each correct backend and seed (default: %(default)d)",
    )
