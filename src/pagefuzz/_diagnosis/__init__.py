"""Works out what a kernel did, from the wrong answer that it gave.

Each guess is a variant of attention: other keys, another scale, an option left out. It is computed
again for a few heads of the worst row, and fits if it gives the kernel's answer within the bound.
"""
