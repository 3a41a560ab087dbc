"""The rules applied to chosen rows of an embedding table, in host memory."""

import functools
import math

import numpy as np

from pserver_optimizers import llvm_source
from pserver_optimizers.base import Optimizer
from pserver_optimizers.cpu import BRIEF_VALUES, Kernel, build_kernel
from pserver_optimizers.dtypes import FLOAT32, Array
from pserver_optimizers.symbols import Program


@functools.cache
def _kernel(program: Program) -> Kernel:
    return build_kernel(program, llvm_source.rows("kernel", program), arrays=3)


def prepare_rows(optimizer: Optimizer) -> None:
    """Compile all that a table with this optimizer can need, whatever a push replaces."""
    for program in optimizer.programs:
        _kernel(program)


def initial_state(optimizer: Optimizer) -> tuple[float, ...]:
    """The first value of each state array, in the order of `state_names`."""
    return tuple(map(optimizer.initial_value, optimizer.state_names))


def update_rows(
    optimizer: Optimizer, count: int, storage: Array, slots: Array, gradients: Array, scale: float
) -> int | None:
    """Apply scale * gradients[i] to row slots[i] of a table that has had `count` updates.

    `storage` is float32 of shape (capacity, 1 + len(state_names), dim), with the weights at [:, 0].
    `slots` are distinct, and negative ones are skipped. An error changes nothing.

    If any of the rows now has NaN or infinity, this returns the i of the first.
    """
    program = optimizer.program
    capacity, arrays, dim = storage.shape
    if storage.dtype != FLOAT32 or not storage.flags.carray or arrays != 1 + len(program.states):
        raise ValueError(
            f"storage must be contiguous, writable float32 with {1 + len(program.states)} arrays "
            f"in a row, not {storage.dtype} of shape {storage.shape}"
        )
    if slots.ndim != 1 or gradients.shape != (len(slots), dim):
        raise ValueError(
            f"slots of shape {slots.shape} and gradients of shape {gradients.shape} "
            f"do not fit rows of {dim} values"
        )
    slots = np.ascontiguousarray(slots, np.int64)
    gradients = np.ascontiguousarray(gradients, FLOAT32)
    if slots.size and slots.max() >= capacity:
        raise IndexError(f"slot {slots.max()} is not among {capacity} slots")
    kernel = _kernel(program)
    coefficients = optimizer.row_coefficients(count).values()
    call = kernel.brief if gradients.size < BRIEF_VALUES else kernel.long
    numbers = kernel.pack(len(slots), dim, arrays * dim, scale, *coefficients, math.inf)
    if not call(storage, slots, gradients, numbers):
        return None
    updated = np.flatnonzero(slots >= 0)
    overflowed = updated[~np.isfinite(storage[slots[updated]]).all(axis=(1, 2))]
    return int(overflowed[0]) if overflowed.size else None
