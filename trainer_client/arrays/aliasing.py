"""The check that `out` shares no memory with the gradients. Weights arrive while gradients are
still being sent, and a retry sends the gradients again."""

import bisect
import ctypes
import functools
from collections.abc import Iterable, Mapping

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import Array


class Footprint:
    """The memory of the arrays in `out`."""

    def __init__(self, outs: Mapping[str, Array]) -> None:
        # Arrays that are not contiguous are written only after the push, so they may overlap.
        self._outs = {
            name: out for name, out in outs.items() if out.size and out.flags.c_contiguous
        }
        self._owners = _owners(self._outs.values())

    @functools.cached_property
    def _extents(self) -> tuple[list[int], list[tuple[int, str]]]:
        """Starts in order, and for each the furthest end so far with its array's name."""
        starts: list[int] = []
        ends: list[tuple[int, str]] = []
        for start, size, name in sorted((_address(a), a.nbytes, n) for n, a in self._outs.items()):
            starts.append(start)
            ends.append(max([(start + size, name), *ends[-1:]]))
        return starts, ends

    def refuse_overlap(self, gradients: Mapping[str, Array]) -> None:
        """Raise if a gradient overlaps an array in `out`. The gradients must be contiguous."""
        if not self._outs:
            return
        if self._owners is not None:
            owners = _owners(gradients.values())
            if owners is not None and owners.isdisjoint(self._owners):
                return
        starts, ends = self._extents
        for name, gradient in gradients.items():
            start = _address(gradient)
            before = bisect.bisect_left(starts, start + gradient.nbytes)
            if before and ends[before - 1][0] > start and gradient.size:
                raise InvalidArgumentError(
                    f"out[{ends[before - 1][1]!r}] overlaps the gradient of parameter {name}"
                )


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, empty or bfloat16; this way is slower
        return int(array.ctypes.data)


def _owners(arrays: Iterable[Array]) -> set[int] | None:
    """The ids of the arrays' owners, or None if one is unknown. Far cheaper than addresses."""
    owners = set()
    for array in arrays:
        owner = array.base
        if owner is None:
            owner = array
        elif type(owner) is not np.ndarray or owner.base is not None:
            return None
        owners.add(id(owner))
    return owners
