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
def _kernel(program: Program, states: tuple[str, ...]) -> Kernel:
    return build_kernel(program, llvm_source.rows("kernel", program, states), arrays=2)


def prepare_rows(optimizer: Optimizer) -> None:
    """Compile all that a table with this optimizer can need, whatever a push replaces."""
    for variant in optimizer.variants:
        _kernel(variant.program, variant.row_states)


def update_rows(
    optimizer: Optimizer, count: int, addresses: Array, gradients: Array, scale: float
) -> bool:
    """Apply scale * gradients[i] to the row at addresses[i], after `count` earlier updates.

    A row is float32: its weights, and then an array for each of `optimizer.row_states`. Rows may
    belong to different tables. The caller vouches for the addresses, which are distinct or 0.

    Returns False if no row can have overflowed.
    """
    if addresses.ndim != 1 or gradients.ndim != 2 or len(gradients) != len(addresses):
        raise ValueError(
            f"addresses of shape {addresses.shape} do not fit gradients of shape {gradients.shape}"
        )
    addresses = np.ascontiguousarray(addresses, np.int64)
    gradients = np.ascontiguousarray(gradients, FLOAT32)
    kernel = _kernel(optimizer.program, optimizer.row_states)
    coefficients = optimizer.row_coefficients(count).values()
    call = kernel.brief if gradients.size < BRIEF_VALUES else kernel.long
    numbers = kernel.pack(*gradients.shape, 0, scale, *coefficients, math.inf)
    return bool(call(addresses, gradients, numbers))
