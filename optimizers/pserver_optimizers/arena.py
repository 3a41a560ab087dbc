"""Host memory for weights, cut from large mappings that the kernel backs with huge pages."""

import contextlib
import mmap
import threading

import numpy as np

from pserver_optimizers.dtypes import Array, DType

_MAPPING_BYTES = 128 << 20  # address space; only what is written becomes resident
_PAGE_BYTES = 4096
_LINE_BYTES = 64
_STAGGERED_BYTES = 64 << 10  # smaller arrays would lose too much to padding
_STAGGER_BYTES = 11 * _LINE_BYTES


class Arena:
    """Thread-safe. A mapping is returned to the system when its last array is gone."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mapping: Array = np.empty(0, np.uint8)
        self._used = 0

    def zeros(self, dtype: DType, size: int, stream: int) -> Array:
        """A new array. Give different `stream` numbers to arrays that one loop reads together.

        They then start at different offsets within a page. At equal offsets they would compete for
        the same cache sets, and loads from one would wait for stores to another.
        """
        length = size * dtype.itemsize
        period = _PAGE_BYTES if length >= _STAGGERED_BYTES else _LINE_BYTES
        offset = (stream + 1) * _STAGGER_BYTES
        with self._lock:
            if self._used + period + length > len(self._mapping):
                self._mapping, self._used = _map(max(_MAPPING_BYTES, period + length)), 0
            start = self._used + (offset - self._used) % period
            self._used = start + length
            return self._mapping[start : self._used].view(dtype)


def _map(length: int) -> Array:
    try:
        mapping = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot map {length} bytes: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):  # this system has no huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
