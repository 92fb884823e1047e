"""The tests of a project that names its backends in `[tool.pagefuzz]` or with --fuzz-backend."""

from pagefuzz.testing import suite

test_fuzz, test_replay = suite()
