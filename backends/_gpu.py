"""Which number formats the current GPU has, for declarations that depend on it."""

import torch


def capability_at_least(major: int, minor: int) -> bool:
    """Of an NVIDIA GPU. With no GPU, an adapter declares all that it can ever take."""
    if not torch.cuda.is_available() or torch.version.hip:
        return True
    return torch.cuda.get_device_capability() >= (major, minor)


DTYPES = ["float16", "bfloat16"] if capability_at_least(8, 0) else ["float16"]
# Triton has no e4m3 before Ada.
TRITON_E4M3 = ["float8_e4m3fn"] if capability_at_least(8, 9) else []
