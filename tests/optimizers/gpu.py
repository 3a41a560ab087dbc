import ctypes
import functools
import os

import pytest


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def require_gpu():
    """Skip where there is none, unless PSERVER_TEST_GPU says that there must be."""
    if not has_gpu():
        (pytest.fail if os.environ.get("PSERVER_TEST_GPU") else pytest.skip)("needs an NVIDIA GPU")
