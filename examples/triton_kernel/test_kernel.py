from pagefuzz.testing import suite

test_fuzz, test_replay = suite("adapter.py:attention")
