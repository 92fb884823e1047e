"""Fuzzes every backend that runs on this machine, and replays every fixture in regressions/."""

from pagefuzz.testing import suite

test_fuzz, test_replay = suite()
