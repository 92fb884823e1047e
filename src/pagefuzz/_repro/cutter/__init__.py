"""Cuts source code down to the definitions and the branches that one case uses."""
