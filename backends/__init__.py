"""Adapters for real libraries. Use them by their registered names; the modules are internal."""
