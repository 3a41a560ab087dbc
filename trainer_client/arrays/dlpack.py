"""Reading where another library's array lies, from DLPack or the CUDA array interface.

numpy.from_dlpack would do for host arrays, but it knows no bfloat16, and makes the arrays of
libraries that predate DLPack 1.0 read-only.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from pserver_proto.model.tensors import BFLOAT16, DType

CPU, CUDA, CUDA_PINNED, CUDA_MANAGED = 1, 2, 3, 13  # DLPack's device types

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6
_READ_ONLY, _COPIED = 1, 2


class Layout(NamedTuple):
    device_type: int
    address: int  # of the first element
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None is C order
    writable: bool
    owner: object  # keeps the memory alive


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_capsule_is = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_capsule_pointer = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)


def from_dlpack(value: Any, **options: Any) -> Layout:
    """The capsule is kept and never marked as used, so its own destructor frees the export."""
    try:
        capsule = value.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = value.__dlpack__(**options)
    if _capsule_is(capsule, b"dltensor_versioned"):
        export = _VersionedTensor.from_address(_capsule_pointer(capsule, b"dltensor_versioned"))
        if export.major != 1:
            raise ValueError(f"DLPack {export.major} is not supported")
        tensor, writable = export.tensor, not export.flags & (_READ_ONLY | _COPIED)
    else:
        tensor, writable = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor")), True
    if tensor.lanes != 1 or (tensor.code not in _KINDS and tensor.code != _BOOL):
        raise ValueError(f"its type, {getattr(value, 'dtype', tensor.code)}, is not supported")
    dtype = np.dtype(bool if tensor.code == _BOOL else f"{_KINDS[tensor.code]}{tensor.bits}")
    axes = range(tensor.ndim)
    return Layout(
        tensor.device_type,
        (tensor.data or 0) + tensor.byte_offset,
        dtype,
        tuple(tensor.shape[axis] for axis in axes),
        tuple(tensor.strides[axis] * dtype.itemsize for axis in axes) if tensor.strides else None,
        writable,
        capsule,
    )


def from_cuda_array_interface(value: Any) -> Layout:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    # The interface has no name for bfloat16.
    is_bfloat16 = str(getattr(value, "dtype", "")).endswith("bfloat16")
    dtype = BFLOAT16 if is_bfloat16 else np.dtype(interface["typestr"])
    if dtype.hasobject:
        raise ValueError("it holds objects")
    address, read_only = interface["data"]
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return Layout(CUDA, address, dtype, shape, strides and tuple(strides), not read_only, value)
