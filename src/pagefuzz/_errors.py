from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """A mistake in the user's input. The message is complete, so no traceback is shown."""


class ToolError(Exception):
    """pagefuzz itself or the machine failed. Never the backend's fault, and never a clean run."""


class BadField(UsageError, ValueError):
    """In a scenario or a user's file. The message starts with the path of the field at fault."""


def require(holds: object, field: str, cause: str) -> None:
    if not holds:
        raise BadField(f"{field}: {cause}")


def in_range(field: str, value: float, low: float, high: float, unit: str = "") -> None:
    """NaN is in no range."""
    if not low <= value <= high:
        amount = f"a total of {value} {unit}" if unit else value
        raise BadField(f"{field}: {amount} is outside the limits, {low} to {high}")


@contextmanager
def within(prefix: str) -> Iterator[None]:
    """Leads the path of any mistake in the block, so that a check names only its own field."""
    try:
        yield
    except UsageError as error:
        raise BadField(f"{prefix}{error}") from None
