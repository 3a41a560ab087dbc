"""The int8 form of float32 values, which lane.proto describes.

`bounds` are the int64 offsets of blocks within `values`, from 0 to its length. A scale has 8
significant bits and a code 7, so their product is exact, and both ends compute the same sums.
"""

from types import ModuleType
from typing import TypeVar

import numpy as np

from pserver_proto.model.tensors import Array

_Count = TypeVar("_Count", int, Array)

RUN_VALUES = 256
SCALE_BYTES = 2
LARGEST = 2.0**126  # of a gradient, so that adding what rounding dropped cannot overflow


def coded_size(values: _Count) -> _Count:
    """In bytes, for one block or for neighbouring blocks of one parameter."""
    size: _Count = values + SCALE_BYTES * -(-values // RUN_VALUES)
    return size


def size_of_blocks(bounds: Array) -> int:
    return int(np.sum(coded_size(np.diff(bounds))))


def encode_sum(values: Array, residual: Array, bounds: Array, data: Array, dropped: Array) -> None:
    """Fill `data` from values + residual, and `dropped` with what rounding takes from that."""
    _kernels().encode(values, np.float32(1), residual, bounds, data, dropped)


def encode_difference(values: Array, base: Array, bounds: Array, data: Array) -> None:
    _kernels().encode(values, np.float32(-1), base, bounds, data, base[:0])


def add_decoded(data: Array, bounds: Array, total: Array) -> None:
    _kernels().add_decoded(data, bounds, total)


def _kernels() -> ModuleType:
    from pserver_proto.wire import int8_kernels  # only a job that uses int8 loads Numba for it

    return int8_kernels
