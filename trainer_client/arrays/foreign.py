"""Other libraries' arrays as NumPy arrays: shared if they are on the host, and copied if not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pserver_proto.model.tensors import Array
from trainer_client.arrays import cuda_driver, dlpack
from trainer_client.arrays.dlpack import Layout

_ON_HOST = (dlpack.CPU, dlpack.CUDA_PINNED)
_ON_CUDA = (dlpack.CUDA, dlpack.CUDA_MANAGED)
_JAX = ("jax", "jaxlib")
_IMMUTABLE = (*_JAX, "tensorflow")  # their exports are not always marked read-only


def is_foreign(value: Any) -> bool:
    return not isinstance(value, np.ndarray) and (
        hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")
    )


def read(value: Any) -> Array:
    """The values of a foreign array, which the caller must not change."""
    value = _detached(value.resolve_neg() if _is_lazily_negated(value) else value)
    if hasattr(value, "__array__"):
        try:  # the fastest way, and it also gathers an array that is spread over devices
            return np.asarray(value)
        except (TypeError, RuntimeError):
            if _library(value) in _JAX:  # it has no other way, and this error names the cause
                raise
    if _device_type(value) in _ON_HOST + _ON_CUDA:
        layout = _layout(value)
    else:
        layout = dlpack.from_dlpack(value, dl_device=(dlpack.CPU, 0), copy=True)
    if layout.device_type in _ON_HOST:
        return _view(layout)
    mirror = _Mirror(layout)
    mirror.download()
    return mirror.array


def destination(value: Any) -> tuple[Array, Callable[[Array], None] | None]:
    """A host array's memory and None; for a GPU array, a host buffer and its upload function."""
    value = _detached(value)
    if _is_lazily_negated(value):
        raise ValueError("it is a negated view of another tensor")
    if _device_type(value) not in _ON_HOST + _ON_CUDA:
        raise ValueError("only arrays on the host or on a CUDA device can be written")
    layout = _layout(value)
    if _library(value) in _IMMUTABLE:
        layout = layout._replace(writable=False)
    if layout.device_type in _ON_HOST:
        return _view(layout), None
    mirror = _Mirror(layout)
    mirror.array.flags.writeable = layout.writable
    return mirror.array, mirror.assign


def _library(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _detached(value: Any) -> Any:
    """PyTorch exports no tensor that is part of a graph."""
    return value.detach() if getattr(value, "requires_grad", False) else value


def _is_lazily_negated(value: Any) -> bool:
    """PyTorch exports the memory of such a tensor, and drops the sign."""
    return hasattr(value, "is_neg") and bool(value.is_neg())


def _device_type(value: Any) -> int:
    if hasattr(value, "__dlpack_device__"):
        return int(value.__dlpack_device__()[0])
    return dlpack.CUDA if hasattr(value, "__cuda_array_interface__") else dlpack.CPU


def _layout(value: Any) -> Layout:
    # This interface comes first because PyTorch's DLPack refuses all GPUs but the current one.
    if hasattr(value, "__cuda_array_interface__"):
        return dlpack.from_cuda_array_interface(value)
    return dlpack.from_dlpack(value)


class _HostMemory:
    def __init__(self, layout: Layout) -> None:
        self._owner = layout.owner
        self.__array_interface__ = {
            "version": 3,
            "data": (layout.address, not layout.writable),
            "typestr": f"V{layout.dtype.itemsize}",
            "shape": layout.shape,
            "strides": layout.strides,
        }


def _view(layout: Layout) -> Array:
    if 0 in layout.shape:  # its address may be null
        return np.empty(layout.shape, layout.dtype)
    return np.asarray(_HostMemory(layout)).view(layout.dtype)


class _Mirror:
    """Host memory with the layout of a GPU array, including the gaps between its elements."""

    def __init__(self, layout: Layout) -> None:
        self._owner = layout.owner
        if layout.strides is None or 0 in layout.shape:
            self._extent = self.array = np.empty(layout.shape, layout.dtype)
            self._address = layout.address
            return
        reaches = [(n - 1) * stride for n, stride in zip(layout.shape, layout.strides, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0)
        self._address = layout.address - before
        self._extent = np.empty(sum(map(abs, reaches)) + layout.dtype.itemsize, np.uint8)
        self.array = np.ndarray(layout.shape, layout.dtype, self._extent, before, layout.strides)

    def download(self) -> None:
        if self._extent.size:
            cuda_driver.download(self._address, self._extent)

    def assign(self, values: Array) -> None:
        if self._extent.nbytes != self.array.nbytes:
            self.download()  # the gaps belong to another array, so the upload must preserve them
        if not np.may_share_memory(values, self._extent):
            np.copyto(self.array, values)
        if self._extent.size:
            cuda_driver.upload(self._address, self._extent)
