import errno
import importlib
import io
import math
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from pagefuzz._cli.arguments import build_parser
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._settings import given_flags

_SECONDS_BETWEEN_INTERRUPTS = 2


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_output()
    arguments = build_parser().parse_args(argv)
    try:
        with _interruptible():
            _require_temporary_folder()
            if arguments.command not in ("new", "selftest"):
                from pagefuzz._config import load_settings

                settings = load_settings(Path(), given_flags(arguments), Path())
                seed = random.randrange(10**6) if settings.seed is None else settings.seed
                arguments.settings = replace(settings, seed=seed)
            status = importlib.import_module(f"pagefuzz._cli.{arguments.command}").run(arguments)
            sys.stdout.flush()
            return int(status)
    except KeyboardInterrupt:
        _complain("interrupted")
        return Exit.INTERRUPTED
    except (UsageError, ToolError) as error:
        _complain(str(error))
    except BrokenPipeError:
        pass  # the reader has seen enough, as with `| head`
    except Exception as error:
        # Python's own status for this would be 1, which means a finding.
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        _complain(str(error) if is_full else traceback.format_exc().rstrip())
    finally:
        _drop_unwritable_output()
    return Exit.ERROR


def _prepare_output() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # as after `>&-`
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _require_temporary_folder() -> None:
    try:
        tempfile.gettempdir()
    except FileNotFoundError as error:
        raise UsageError(
            f"{error.strerror}. If the disk is full, make room or set TMPDIR"
        ) from None


@contextmanager
def _interruptible() -> Iterator[None]:
    """A CI runner's SIGTERM is treated like Ctrl-C, so that findings are still reported."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        # `timeout` and others signal both the process and its group.
        if time.monotonic() - last > _SECONDS_BETWEEN_INTERRUPTS:
            last = time.monotonic()
            raise KeyboardInterrupt

    with ExitStack() as undo:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _complain(message: str) -> None:
    from pagefuzz._report.text import printable

    with suppress(OSError):
        print(f"pagefuzz: {printable(message)}", file=sys.stderr)


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, print a complaint and change the status to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
