"""Checks on a new adapter: its conventions, the shapes that it takes, and its edges."""
