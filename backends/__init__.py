"""Adapters for real libraries. Use them by their registered names; the modules are internal.

A library's folder has no `__init__.py`. Python prefers a regular package anywhere on its path to
such a folder, so `torch/` cannot shadow torch even when this directory comes first.
"""
