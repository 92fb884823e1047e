"""Runs one scenario on one backend, in this process, and judges what came back."""
