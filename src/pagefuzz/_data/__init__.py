"""Turns a scenario into tensors that are the same on every device and torch release."""
