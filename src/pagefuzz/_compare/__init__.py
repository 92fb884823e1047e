"""Runs the same scenarios on an old and a new backend, and says what changed."""
