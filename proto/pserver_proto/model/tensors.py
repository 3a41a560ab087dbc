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
INT64 = np.dtype(np.int64)
HALVES: frozenset[DType] = frozenset({FLOAT16, BFLOAT16})
FLOATS: frozenset[DType] = HALVES | {FLOAT32, FLOAT64}

_BY_CODE = {int(code): np.dtype(name.lower()) for name, code in model_pb2.DType.items()}
_CODES = {dtype: code for code, dtype in _BY_CODE.items()}
DTYPES = frozenset(_CODES)

# A half type's bits without the sign are at least this for infinity and NaN.
_HALF_INFINITY: dict[DType, int] = {FLOAT16: 0x7C00, BFLOAT16: 0x7F80}
SCAN_VALUES = 1 << 28  # BLAS counts in 32 bits
_vdot = inspect.unwrap(np.vdot)  # without the dispatch to other array types


def dtype_code(dtype: DType) -> model_pb2.DType:
    return cast(model_pb2.DType, _CODES[dtype])


def dtype_from_code(code: int) -> DType:
    if code not in _BY_CODE:
        raise InvalidArgumentError(f"{code} is not the code of an element type")
    return _BY_CODE[code]


def all_finite(flat: Array) -> bool:
    """Whether a contiguous 1-d array is free of NaN and infinity. Allocates nothing large."""
    dtype = flat.dtype
    if dtype not in FLOATS or not flat.size:
        return True
    if dtype in HALVES:
        infinity = _HALF_INFINITY[dtype]
        signed, unsigned = flat.view(np.int16), flat.view(np.uint16)
        return bool(signed.max() < infinity and unsigned.max() < infinity | 0x8000)
    # A sum of squares is the fastest pass that NumPy has. It may overflow on finite values.
    if flat.size <= SCAN_VALUES and math.isfinite(_vdot(flat, flat)):
        return True
    return math.isfinite(flat.min()) and math.isfinite(flat.max())


def surely_finite(flats: list[Array]) -> bool:
    """A quick `all_finite` for many float32 or float64 arrays, of at most SCAN_VALUES each.
    It may also be False for very large finite values."""
    return all(map(math.isfinite, map(_vdot, flats, flats)))


def require_finite(flat: Array, what: str) -> None:
    if not all_finite(flat):
        index = int(np.argmin(np.isfinite(flat)))
        found = "NaN" if np.isnan(flat[index]) else "infinity"
        raise InvalidArgumentError(f"{what} must be finite, but has {found} at flat index {index}")


def decode(content: bytes | Array, dtype: DType, size: int, what: object) -> Array:
    """View bytes as `size` values, without copying."""
    if len(content) != size * dtype.itemsize:
        raise InvalidArgumentError(
            f"{what} has {len(content)} bytes, but {size} values of {dtype} "
            f"take {size * dtype.itemsize}"
        )
    return np.frombuffer(content, dtype)
