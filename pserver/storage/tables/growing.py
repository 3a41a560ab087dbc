"""An array that grows without being copied."""

import contextlib
import math
import mmap

import numpy as np
from numpy.typing import DTypeLike

from pserver_proto.model.tensors import Array

_HUGE_PAGE = 2 << 20
_LARGE = 2 * _HUGE_PAGE  # a small table should not pay for a huge page
_MADV_COLLAPSE = 25  # from Linux 6.1: turn pages that are already in use into huge ones


class Growing:
    """`array` starts as zeros, whose pages cost nothing until they are written.

    Growing moves page tables and no data, provided that nobody holds a view of `array`.
    """

    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype, self._row_shape = np.dtype(dtype), row_shape
        self.row_bytes = self._dtype.itemsize * math.prod(row_shape)
        self._memory = mmap.mmap(-1, mmap.PAGESIZE + self.row_bytes, flags=mmap.MAP_PRIVATE)
        self._map()

    def reserve(self, rows: int) -> None:
        """Raises OSError, with nothing changed, if the system has no room."""
        if rows <= len(self.array):
            return
        size = max(rows * self.row_bytes, len(self._memory) * 5 // 4)
        was_small, large = len(self._memory) < _LARGE, size >= _LARGE
        size += -size % (_HUGE_PAGE if large else mmap.PAGESIZE)
        del self.array
        try:
            self._memory.resize(size)
        except (BufferError, SystemError, AttributeError):  # a live view, or no mremap
            larger = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            larger[: len(self._memory)] = memoryview(self._memory)
            self._memory = larger
        finally:
            self._map()
        if large and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # the kernel may lack them
                self._memory.madvise(mmap.MADV_HUGEPAGE)
                if was_small:
                    self._memory.madvise(_MADV_COLLAPSE, 0, _LARGE)

    def touch(self, rows: int) -> None:
        """Have the system provide the pages of these rows. No value changes."""
        np.frombuffer(self._memory, np.uint8, rows * self.row_bytes)[:: mmap.PAGESIZE] += 0

    def release(self, rows: int) -> None:
        """Give the system most of the memory past these rows, whose values are then undefined."""
        start = (rows * self.row_bytes // _HUGE_PAGE + 2) * _HUGE_PAGE
        if start < len(self._memory):
            self._memory.madvise(mmap.MADV_DONTNEED, start)

    def _map(self) -> None:
        rows = len(self._memory) // self.row_bytes
        values = np.frombuffer(self._memory, self._dtype, rows * math.prod(self._row_shape))
        self.array: Array = values.reshape(rows, *self._row_shape)
        self.address: int = values.__array_interface__["data"][0]
