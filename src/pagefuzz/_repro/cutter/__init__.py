"""Cuts source code down to the definitions that a script uses."""
