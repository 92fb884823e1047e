class UsageError(Exception):
    """A mistake in the user's input. The message is complete, so no traceback is shown."""


class ToolError(Exception):
    """pagefuzz itself or the machine failed. Never the backend's fault, and never a clean run."""
