import importlib
import signal
import sys
import traceback
from collections.abc import Sequence

from pagefuzz._cli.arguments import build_parser
from pagefuzz._cli.exits import Exit
from pagefuzz._errors import ToolError, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # A CI runner's polite stop is treated like Ctrl-C, so that findings are still reported.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        command = importlib.import_module(f"pagefuzz._cli.{arguments.command}")
        return int(command.run(arguments))
    except KeyboardInterrupt:
        print("pagefuzz: interrupted", file=sys.stderr)
        return Exit.INTERRUPTED
    except (UsageError, ToolError) as error:
        from pagefuzz._report.text import printable

        print(f"pagefuzz: {printable(str(error))}", file=sys.stderr)
    except Exception:
        # Python's own status for this would be 1, which means a finding.
        traceback.print_exc()
    return Exit.ERROR
