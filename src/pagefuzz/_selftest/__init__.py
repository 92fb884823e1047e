"""Measures the search on planted faults, beside a fixed grid."""
