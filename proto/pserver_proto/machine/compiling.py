"""Compiling functions with Numba. Importing this module takes a few tenths of a second."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(signature: Any = None, **options: Any) -> Callable[[_Function], _Function]:
    """With a signature, a function is compiled on import and never during a step.

    Without one it is a helper, which is cached as a part of its callers.
    """

    def compile_(function: _Function) -> _Function:
        jit = partial(numba.njit, signature, nogil=True, error_model="numpy", **options)
        try:
            return cast(_Function, jit(cache=signature is not None)(function))
        except (RuntimeError, OSError):  # there is no folder, or no room, for the cache
            return cast(_Function, jit()(function))

    return compile_


def read_only(dtype: str) -> Any:
    """For a signature: a flat, contiguous array that may be read-only."""
    return numba.types.Array(getattr(numba.types, dtype), 1, "C", readonly=True)
