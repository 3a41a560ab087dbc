"""A flat run of weights with its optimizer state, on a device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pserver_optimizers.base import Optimizer
from pserver_optimizers.devices import Device

Array = NDArray[Any]


def working_dtype(dtype: np.dtype[Any], optimizer: Optimizer | None) -> np.dtype[Any]:
    """The type that is stored and computed in: half types train on float32."""
    is_half = dtype.itemsize == 2 and dtype.kind not in "iu"
    return np.dtype(np.float32) if is_half and optimizer else dtype


def bytes_per_value(dtype: np.dtype[Any], optimizer: Optimizer | None) -> int:
    arrays = 1 + len(optimizer.state_names if optimizer else ())
    return arrays * working_dtype(dtype, optimizer).itemsize


def prepare(device: Device, dtype: np.dtype[Any], optimizer: Optimizer | None) -> None:
    """Compile all that weights of this kind can need, so that training never waits for it."""
    if optimizer:
        _kernel(optimizer, working_dtype(dtype, optimizer))


def _kernel(optimizer: Optimizer, dtype: np.dtype[Any]) -> Callable[..., None]:
    from pserver_optimizers import cpu

    rule, coefficients = optimizer.plan(0)
    return cpu.kernel(rule, dtype, len(optimizer.state_names), len(coefficients))


def add_scaled(total: Array, gradient: Array, scale: float, *, fresh: bool) -> None:
    """total = scale * gradient, plus what it held unless `fresh`. On the host."""
    term = gradient.astype(total.dtype, copy=False) * total.dtype.type(scale)
    total[:] = term if fresh else total + term


class Weights:
    """Not thread-safe. Arrays passed in are flat, contiguous, aligned and writable host arrays.

    They may be of any float type if the weights are floats, and are free for reuse on return.
    `state` names an array of optimizer state; None is the weights themselves.
    """

    def __init__(
        self, device: Device, dtype: np.dtype[Any], optimizer: Optimizer | None, size: int
    ) -> None:
        self.dtype = working_dtype(dtype, optimizer)
        names = (None, *(optimizer.state_names if optimizer else ()))
        self._arrays = {name: np.zeros(size, self.dtype) for name in names}
        if optimizer:
            self._kernel = _kernel(optimizer, self.dtype)

    def read(self, start: int, out: Array, state: str | None = None) -> None:
        out[:] = self._arrays[state][start : start + len(out)]

    def write(self, start: int, values: Array, state: str | None = None) -> None:
        self._arrays[state][start : start + len(values)] = values

    def update(
        self, start: int, gradient: Array, scale: float, optimizer: Optimizer, count: int
    ) -> None:
        """Apply scale * gradient to weights that have had `count` updates."""
        arrays = [array[start : start + len(gradient)] for array in self._arrays.values()]
        gradient = gradient.astype(self.dtype, copy=False)
        self._kernel(*arrays, gradient, self.dtype.type(scale), *optimizer.plan(count)[1])
