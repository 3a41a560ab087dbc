"""Element types, and the checks that both ends make on values."""

import inspect
import math
from typing import cast

import numpy as np

from pserver_optimizers.dtypes import BFLOAT16 as BFLOAT16
from pserver_optimizers.dtypes import FLOAT16 as FLOAT16
from pserver_optimizers.dtypes import FLOAT32 as FLOAT32
from pserver_optimizers.dtypes import FLOAT64 as FLOAT64
from pserver_optimizers.dtypes import Array as Array
from pserver_optimizers.dtypes import DType as DType
from pserver_proto import model_pb2
from pserver_proto.errors import InvalidArgumentError

BYTE = np.dtype(np.uint8)
INT8 = np.dtype(np.int8)
INT64 = np.dtype(np.int64)
HALVES: frozenset[DType] = frozenset({FLOAT16, BFLOAT16})
FLOATS: frozenset[DType] = HALVES | {FLOAT32, FLOAT64}

_BY_CODE = {int(code): np.dtype(name.lower()) for name, code in model_pb2.DType.items()}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
DTYPES = frozenset(_CODES)

SCAN_VALUES = 1 << 28  # BLAS counts in 32 bits
_vdot = inspect.unwrap(np.vdot)  # without the dispatch to other array types


def dtype_code(dtype: DType) -> model_pb2.DType:
    return cast(model_pb2.DType, _CODES[dtype])


def dtype_from_code(code: int) -> DType:
    if code not in _BY_CODE:
        raise InvalidArgumentError(f"{code} is not the code of an element type")
    return _BY_CODE[code]


def magnitude(flat: Array) -> float:
    """A bound on the absolute values of a contiguous 1-d array, which is finite if they all are.
    It is 0 for integers. Allocates nothing large."""
    dtype = flat.dtype
    if dtype not in FLOATS or not flat.size:
        return 0.0
    if dtype in HALVES:  # their bits without the sign order them by size, with NaN last
        positive, negative = flat.view(np.int16).max(), flat.view(np.uint16).max()
        return float(np.uint16(max(int(positive), int(negative) - 0x8000)).view(dtype))
    # A sum of squares is the fastest pass that NumPy has. It may overflow on finite values.
    if flat.size <= SCAN_VALUES and math.isfinite(squares := _vdot(flat, flat)):
        return math.sqrt(squares)
    return max(-float(flat.min()), float(flat.max()))


def all_finite(flat: Array) -> bool:
    return math.isfinite(magnitude(flat))


def surely_finite(flats: list[Array]) -> bool:
    """A quick `all_finite` for many float32 or float64 arrays, of at most SCAN_VALUES each.
    It may also be False for very large finite values."""
    return all(map(math.isfinite, map(_vdot, flats, flats)))


def require_finite(flat: Array, what: str) -> float:
    """Returns the array's `magnitude`."""
    if not math.isfinite(bound := magnitude(flat)):
        index = int(np.argmin(np.isfinite(flat)))
        found = "NaN" if np.isnan(flat[index]) else "infinity"
        raise InvalidArgumentError(f"{what} must be finite, but has {found} at flat index {index}")
    return bound


def decode(content: bytes | Array, dtype: DType, size: int, what: object) -> Array:
    """View bytes as `size` values, without copying."""
    if len(content) != size * dtype.itemsize:
        raise InvalidArgumentError(
            f"{what} has {len(content)} bytes, but {size} values of {dtype} "
            f"take {size * dtype.itemsize}"
        )
    return np.frombuffer(content, dtype)
