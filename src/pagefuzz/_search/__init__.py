"""The search: draw, run, confirm, shrink, fold duplicates, and go on."""
