"""Whole engines, which serve a probe model whose every output is known beforehand."""
