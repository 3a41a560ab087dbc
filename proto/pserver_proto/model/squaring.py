"""The compiled loop behind clipping.squares. It checks no bound."""

import numpy as np
from numba import float64

from pserver_proto.machine.compiling import compiled, read_only
from pserver_proto.model.tensors import Array

_SIGNATURES = [(read_only(dtype), read_only("int64"), float64) for dtype in ("float32", "float64")]


@compiled(_SIGNATURES, fastmath={"reassoc"})  # the order of a sum still depends only on its length
def sums_of_squares(values: Array, bounds: Array, scale: float) -> Array:
    sums = np.empty(len(bounds) - 1)
    for number in range(len(sums)):
        part, total = values[bounds[number] : bounds[number + 1]], 0.0
        for index in range(len(part)):
            value = np.float64(part[index])
            total += value * value
        sums[number] = total * scale * scale
    return sums
