"""The code that scripts are cut from. It may import torch, the standard library and our own code.

A condition on `case`, `step`, `layer` or `device` alone is decided when the script is cut, if the
whole case agrees on it. So those names must always mean the case's own records. A function that is
called once, and returns only at its end, is pasted into its caller.
"""
