"""Rules as fused, vectorised Numba loops that release the GIL."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from pserver_optimizers.base import Rule

_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}


@functools.cache
def kernel(rule: Rule, dtype: np.dtype[Any], states: int, coefficients: int) -> Callable[..., None]:
    """Compile (weights, *state, gradient, scale, *coefficients) -> None."""
    arrays = ["w", *(f"s{i}" for i in range(states))]
    scalars = "".join(f", c{i}" for i in range(coefficients))
    cells = [f"{array}[i]" for array in arrays]
    source = (
        f"def loop({', '.join(arrays)}, g, scale{scalars}):\n"
        f"    for i in range(len(g)):\n"
        f"        {', '.join(cells)}, = "
        f"rule({', '.join([cells[0], 'scale * g[i]', *cells[1:]])}{scalars})\n"
    )
    namespace = {"rule": numba.njit(inline="always", **_OPTIONS)(rule)}
    exec(source, namespace)
    scalar = numba.from_dtype(dtype)
    signature = numba.void(*[scalar[::1]] * (states + 2), *[scalar] * (coefficients + 1))
    compiled: Callable[..., None] = numba.njit(signature, **_OPTIONS)(namespace["loop"])
    return compiled
