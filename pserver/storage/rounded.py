"""The copy of a slab's weights that sync trainers hold under int8 compression."""

from collections.abc import Callable, Sequence

import numpy as np

from pserver.storage.gradients import Span, ThreadScratch
from pserver.storage.memory import Budget
from pserver_proto.model.tensors import BYTE, FLOAT32, INT64, Array
from pserver_proto.wire import int8
from pserver_proto.wire.frames import ReplyBuffer

Fill = Callable[[Sequence[Span], Array], None]  # gives an array the weights of some blocks

_weights, _differences = ThreadScratch(), ThreadScratch()


class RoundedCopy:
    """The copy for new weights is the old one plus the int8 form of their difference from it.

    It takes that step only before the weights change again. Until then each reader's reply is
    computed from the old copy, so no difference need be stored. The slab's lock guards it.
    """

    def __init__(self, offsets: Sequence[int], budget: Budget, what: str) -> None:
        budget.claim(offsets[-1] * FLOAT32.itemsize, f"the int8 copy of {what}")
        self.stamp = 0  # of the weights that it stands for; 0 if it must start from them again
        self._offsets = np.array(offsets, INT64)
        self.values = np.empty(offsets[-1], FLOAT32)

    def catch_up(self, stamp: int, fill: Fill) -> None:
        whole = [(0, len(self._offsets) - 1)]
        if not self.stamp:
            fill(whole, self.values)
        elif self.stamp != stamp:
            difference = self._difference(whole, self._offsets, self.values, fill)
            int8.add_decoded(difference, self._offsets, self.values)
        self.stamp = stamp

    def reply(
        self, spans: Sequence[Span], stamp: int, fill: Fill, base: int, buffer: ReplyBuffer
    ) -> tuple[int, Array]:
        """The copy for the weights with `stamp`, for a reader who has that with `base`.

        Returns `base` and a difference, or 0 and the whole of those blocks.
        """
        offsets = self._offsets
        parts = [self.values[offsets[first] : offsets[end]] for first, end in spans]
        old, bounds = (
            parts[0] if len(parts) == 1 else np.concatenate(parts),
            bounds_of(offsets, spans),
        )
        difference = None if stamp == self.stamp else self._difference(spans, bounds, old, fill)
        if difference is not None and base == self.stamp:
            data = buffer(len(difference))
            data[:] = difference
            return base, data
        data = buffer(old.nbytes)
        data[:] = old.view(BYTE)
        if difference is not None:
            int8.add_decoded(difference, bounds, data.view(FLOAT32))
        return 0, data

    def _difference(self, spans: Sequence[Span], bounds: Array, old: Array, fill: Fill) -> Array:
        weights = _weights.take(old.nbytes).view(FLOAT32)
        fill(spans, weights)
        difference = _differences.take(int8.size_of_blocks(bounds))
        int8.encode_difference(weights, old, bounds, difference)
        return difference


def bounds_of(offsets: Sequence[int] | Array, spans: Sequence[Span]) -> Array:
    """Where each of these blocks starts, and the last one ends, if they lie end to end."""
    sizes = [np.diff(offsets[first : end + 1]) for first, end in spans]
    return np.concatenate([[0], *sizes]).cumsum(dtype=INT64)
