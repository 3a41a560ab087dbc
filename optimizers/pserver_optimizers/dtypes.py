"""The float types that kernels know."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
HALVES = (FLOAT16, BFLOAT16)
WORKING = (FLOAT32, FLOAT64)  # rules compute in these
LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in WORKING}
# The least magnitude that rounds to infinity in a half type.
HALF_LIMITS = {FLOAT16: float.fromhex("0x1.ffep15"), BFLOAT16: float.fromhex("0x1.ffp127")}
