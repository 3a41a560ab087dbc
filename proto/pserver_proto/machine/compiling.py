"""Compiling functions with Numba. Importing this module takes a few tenths of a second."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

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


def _emit_prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        address = builder.bitcast(builder.gep(data, [arguments[1]]), byte)
        function = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        builder.call(function, [address, word(0), word(3), word(1)])
        return context.get_dummy_value()

    return numba.void(array, numba.int64), emit


def _emit_pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return numba.types.voidptr(numba.int64), emit


# Prefetches the element at a flat index. It never faults, so the index may be out of bounds.
prefetch: Callable[[Any, int], None] = intrinsic(_emit_prefetch)
# An address as a pointer, for numba.carray.
pointer: Callable[[int], Any] = intrinsic(_emit_pointer)
