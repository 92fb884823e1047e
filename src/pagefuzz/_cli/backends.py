"""`pagefuzz backends`"""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing

from pagefuzz._cli import edges
from pagefuzz._cli.backend_tables import Loading, backends_text
from pagefuzz._cli.exits import Exit
from pagefuzz._cli.progress import Progress
from pagefuzz._errors import ToolError, UsageError
from pagefuzz._worker.client import Child
from pagefuzz._worker.messages import Target, Unavailable
from pagefuzz._worker.specs import checked_spec
from pagefuzz.backends._registry import registered

# Each child on a GPU holds about 1 GiB of its memory.
_AT_ONCE = 4


def run(arguments: Namespace) -> Exit:
    names = list(dict.fromkeys(map(checked_spec, arguments.backend)) or registered())
    if arguments.edges:
        return edges.run(names, arguments)
    if arguments.axes:
        raise UsageError("--compile needs --edges")
    loadings: dict[str, Loading] = {}
    with Progress() as progress:
        for start in range(0, len(names), _AT_ONCE):
            group = names[start : start + _AT_ONCE]
            progress.show(f"loading {', '.join(group)}")
            loadings.update(_load_together(group, arguments.settings.device))
    # If not even the plain PyTorch backend loads, the fault is the machine's or the flag's.
    for name in names if arguments.backend else ["tiled"]:
        if isinstance(error := loadings[name], UsageError | ToolError):
            raise error
    print(backends_text(loadings))
    return Exit.CLEAN


def _load_together(names: list[str], device: str | None) -> Iterator[tuple[str, Loading]]:
    with ExitStack() as stack:
        children = [stack.enter_context(closing(Child(Target(name, device)))) for name in names]
        for name, child in zip(names, children, strict=True):
            try:
                yield name, child.info
            except (Unavailable, UsageError, ToolError) as error:
                yield name, error
