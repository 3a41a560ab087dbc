"""The interface of a device: allocate, copy in, copy out and launch."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from pserver_optimizers.dtypes import WORKING, Array, DType
from pserver_optimizers.symbols import Program

# Further gradients, each with its factor. All are writable, contiguous, and of the buffers' type.
Addends = tuple[tuple[float, Array], ...]


class Device(ABC):
    """Thread-safe, as long as each allocation is used by one thread at a time.

    A buffer is whatever `allocate` returns. Host arrays are flat, and free for reuse on return.
    Callers check bounds.
    """

    name: str

    def computes_in(self, dtype: DType) -> bool:
        return dtype in WORKING

    @abstractmethod
    def reserve(self, size: int) -> object:
        """Set `size` bytes aside for as long as the result lives, or raise MemoryError."""

    @abstractmethod
    def compile(self, programs: Iterable[Program], dtype: DType) -> None:
        """Compile now, so that no later update with these programs and this type has to."""

    @abstractmethod
    def allocate(self, dtype: DType, size: int, used: Sequence[bool]) -> list[Any]:
        """A buffer of zeros for each of `used`, which is False for one that may never be written.

        Raises MemoryError.
        """

    @abstractmethod
    def write(self, buffer: Any, start: int, values: Array) -> None: ...

    @abstractmethod
    def read(self, buffer: Any, start: int, out: Array) -> None: ...

    @abstractmethod
    def launch(
        self,
        program: Program,
        buffers: Sequence[Any],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
        echo: bool,
        addends: Addends = (),
        overflow: threading.Event | None = None,
    ) -> None:
        """Update the values from `start`, after adding `addends` to `gradient` in their order.

        With `echo`, leave the new weights in `gradient` and in each addend.

        `overflow` is set if the program's `fits` is false for any value. Without `echo`, a device
        may set it as late as in the next call on that value.
        """

    @abstractmethod
    def preview(
        self,
        program: Program,
        buffers: Sequence[Any],
        start: int,
        gradient: Array,
        coefficients: Sequence[float],
    ) -> None:
        """Leave in `gradient` the very weights that `launch` would give, and store nothing."""
