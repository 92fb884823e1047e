from enum import IntEnum


class Exit(IntEnum):
    CLEAN = 0
    FINDING = 1
    ERROR = 2
    INTERRUPTED = 130
