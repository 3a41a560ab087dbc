"""Copies between the host and a GPU, through NVIDIA's driver, so that a trainer needs no CuPy."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from pserver_proto.errors import PServerError
from pserver_proto.model.tensors import Array

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_DEVICE_ORDINAL = 9  # CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL


def download(address: int, host: Array) -> None:
    with _context_of(address):
        target, source = c_void_p(host.ctypes.data), c_uint64(address)
        _call("cuMemcpyDtoH_v2", target, source, c_size_t(host.nbytes))


def upload(address: int, host: Array) -> None:
    with _context_of(address):
        target, source = c_uint64(address), c_void_p(host.ctypes.data)
        _call("cuMemcpyHtoD_v2", target, source, c_size_t(host.nbytes))
        _call("cuCtxSynchronize")  # the copy may return before its last bytes have landed


@contextmanager
def _context_of(address: int) -> Iterator[None]:
    """Make the GPU that holds `address` current, and wait for all of its streams."""
    ordinal, device, context = c_int(), c_int(), c_void_p()
    _call("cuPointerGetAttribute", byref(ordinal), c_int(_DEVICE_ORDINAL), c_uint64(address))
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        _call("cuCtxPushCurrent_v2", context)
        try:
            _call("cuCtxSynchronize")
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(context))
    finally:
        _call("cuDevicePrimaryCtxRelease_v2", device)


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        reason = name.value.decode() if name.value else status
        raise PServerError(f"{function} failed with {reason}")


@functools.cache
def _driver() -> ctypes.CDLL:
    """NVIDIA's driver. The library that made the array has already initialised it."""
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise PServerError(
            f"an array is on a GPU, but NVIDIA's driver is missing: {error}"
        ) from None
