"""A flat array of weights with its optimizer state, on a device."""

import math
import threading

import numpy as np

from pserver_optimizers.base import Optimizer
from pserver_optimizers.cpu import ADD, HOST, SUM
from pserver_optimizers.device import Addends, Device
from pserver_optimizers.dtypes import FLOAT32, HALF_LIMITS, HALVES, WORKING, Array, DType


def working_dtype(dtype: DType, optimizer: Optimizer | None) -> DType:
    """The type that is stored and computed in: half types train on float32."""
    return FLOAT32 if optimizer and dtype in HALVES else dtype


def bytes_per_value(dtype: DType, optimizer: Optimizer | None) -> int:
    arrays = 1 + len(optimizer.state_names if optimizer else ())
    return arrays * working_dtype(dtype, optimizer).itemsize


def _home(device: Device, dtype: DType, optimizer: Optimizer | None) -> Device:
    """Constants and counters would gain nothing from a GPU, so they stay on the host."""
    return device if optimizer and device.computes_in(dtype) else HOST


def prepare(device: Device, dtype: DType, optimizer: Optimizer | None) -> None:
    """Compile all that updates of such weights can need, so that training never waits for it."""
    dtype = working_dtype(dtype, optimizer)
    _home(device, dtype, optimizer).compile(optimizer.programs if optimizer else (), dtype)


def add_scaled(total: Array, gradient: Array, scale: float) -> None:
    """total += scale * gradient, on the host."""
    if total.shape != gradient.shape or not total.flags.carray:
        raise ValueError("the total must be contiguous, writable and of the gradient's shape")
    if total.dtype in WORKING:
        HOST.launch(ADD, (total,), 0, gradient, (scale,), False)
    elif scale != 1:
        raise ValueError(f"values of {total.dtype} cannot be scaled by {scale}")
    else:
        total += gradient


def sum_into(total: Array, gradient: Array, addends: Addends) -> None:
    """total = gradient + addends, rounded as in an update. The addends have the total's type."""
    if addends and total.dtype in WORKING:
        (factor, second), addends = addends[0], addends[1:]
        HOST.launch(SUM, (total, gradient), 0, second, (factor,), False)
    else:
        HOST.write(total, 0, gradient)
    for factor, values in addends:
        add_scaled(total, values, factor)


class Weights:
    """Not thread-safe. Arrays passed in are flat host arrays, and free for reuse on return.

    They may be of any float type if the weights are floats, and read-only unless they are written.
    `state` names an array of optimizer state; None is the weights themselves.
    Raises MemoryError if the device is full.
    """

    def __init__(
        self, device: Device, dtype: DType, optimizer: Optimizer | None, size: int
    ) -> None:
        self.dtype, self._size = working_dtype(dtype, optimizer), size
        self._device = _home(device, self.dtype, optimizer)
        self._has_kernel = self.dtype in WORKING
        self._limit = HALF_LIMITS.get(dtype, math.inf)
        self._overflow = threading.Event()
        self._wrapped: list[Array] = []  # the indices of integers, until `take_overflows`
        states = optimizer.state_names if optimizer else ()
        stores = optimizer.program.stores if optimizer else {}
        used = [True, *(array in stores for array in range(1, 1 + len(states)))]
        self._buffers = self._device.allocate(self.dtype, size, used)
        self._named = dict(zip((None, *states), self._buffers, strict=True))
        self._unused = {state for state, use in zip(states, used[1:], strict=True) if not use}
        for state in states:
            if optimizer and (value := optimizer.initial_value(state)):
                self.write(0, np.full(size, value, self.dtype), state)

    def read(self, start: int, out: Array, state: str | None = None) -> None:
        self._check(start, out)
        self._device.read(self._named[state], start, out)

    def write(self, start: int, values: Array, state: str | None = None) -> None:
        self._check(start, values)
        if state in self._unused and self._holds(start, values, state):
            return  # so that restoring plain SGD does not make its momentum buffer resident
        self._device.write(self._named[state], start, values)

    def update(
        self,
        start: int,
        gradient: Array,
        scale: float,
        optimizer: Optimizer,
        count: int,
        *,
        echo: bool = False,
        addends: Addends = (),
    ) -> None:
        """Apply scale * (gradient + addends) to weights that have had `count` updates.

        `optimizer` is the weights' own, or comes from its `for_push`. With `echo`, the new weights
        are also left in `gradient`, in its type, and in each addend.
        """
        self._check(start, gradient)
        if addends:
            self._check_sum(gradient, addends)
        program = optimizer.program
        if len(program.states) + 1 != len(self._buffers):
            raise ValueError(f"these weights were not made for {optimizer}")
        if self._has_kernel:
            coefficients = self._coefficients(scale, optimizer, count)
            self._device.launch(
                program, self._buffers, start, gradient, coefficients, echo, addends, self._overflow
            )
        else:
            self._add_integers(start, [(scale, gradient), *addends], echo)

    def preview(
        self,
        start: int,
        gradient: Array,
        scale: float,
        optimizer: Optimizer,
        count: int,
        out: Array,
    ) -> None:
        """Fill `out` with the float weights that `update` would give, and change nothing."""
        self._check(start, gradient)
        values = out if out.dtype == self.dtype else np.empty(len(out), self.dtype)
        values[:] = gradient
        coefficients = self._coefficients(scale, optimizer, count)
        self._device.preview(optimizer.program, self._buffers, start, values, coefficients)
        if values is not out:
            HOST.read(values, 0, out)

    def _coefficients(self, scale: float, optimizer: Optimizer, count: int) -> tuple[float, ...]:
        return (scale, *optimizer.coefficients(count).values(), self._limit)

    def take_overflows(self) -> dict[str | None, Array]:
        """If an update has overflowed since the last call: the indices of such values, by `state`.

        Those are integers that wrapped around, and floats that are not finite, also in a half type.
        After an update without `echo`, an accelerator may tell only after the next read or update.
        """
        if not self._overflow.is_set():
            return {}
        found = self._find_overflows()
        self._overflow.clear()  # only now, since reading can set it
        return {state: indices for state, indices in found.items() if indices.size}

    def _find_overflows(self) -> dict[str | None, Array]:
        if not self._has_kernel:
            wrapped, self._wrapped = self._wrapped, []
            return {None: np.concatenate(wrapped)}
        found, values = {}, np.empty(self._size, self.dtype)
        for state in self._named:
            self.read(0, values, state)
            found[state] = np.flatnonzero(~(abs(values) < (math.inf if state else self._limit)))
        return found

    def _add_integers(self, start: int, terms: list[tuple[float, Array]], echo: bool) -> None:
        """Sum is their only rule. A sum that wraps around and back again is exact."""
        total = self._buffers[0][start : start + len(terms[0][1])]
        wraps = np.zeros(len(total), np.int32)
        for factor, values in terms:
            before = total.copy()
            add_scaled(total, values, factor)
            wraps += total < before  # as expected only if the value is negative
            wraps -= values < 0
        for _, values in terms if echo else ():
            values[:] = total
        if wraps.any():
            self._wrapped.append(start + np.flatnonzero(wraps))
            self._overflow.set()

    def _check_sum(self, gradient: Array, addends: Addends) -> None:
        for factor, values in ((1.0, gradient), *addends):
            fits = values.dtype == self.dtype and values.size == gradient.size
            if not (fits and values.flags.carray and isinstance(factor, float)):
                raise ValueError(
                    f"a sum takes writable {self.dtype} arrays of one size, with float factors"
                )

    def _check(self, start: int, array: Array) -> None:
        """Check the bounds here, because kernels do not."""
        if not 0 <= start <= self._size - array.size:
            raise IndexError(f"values {start} to {start + array.size} are not among {self._size}")

    def _holds(self, start: int, values: Array, state: str | None) -> bool:
        held = np.empty(len(values), self.dtype)
        self.read(start, held, state)
        return held.tobytes() == values.tobytes()
