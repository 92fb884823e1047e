"""For tests that run Triton kernels on the CPU."""

from importlib.metadata import PackageNotFoundError, version

import pytest
from packaging.version import Version


def _why_not():
    try:
        triton, numpy = Version(version("triton")), Version(version("numpy"))
    except PackageNotFoundError:
        return "triton is not installed"
    is_broken = triton < Version("3.7") and numpy >= Version("2.4")
    return f"Triton {triton}'s interpreter does not work with NumPy {numpy}" if is_broken else ""


needs_the_interpreter = pytest.mark.skipif(bool(_why_not()), reason=_why_not())
