"""A run of blocks that is locked, updated and sent as one."""

import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pserver.logic.round import Update
from pserver.storage.overflows import Overflows
from pserver_optimizers import Optimizer
from pserver_optimizers.devices import Device
from pserver_optimizers.dtypes import LARGEST, WORKING
from pserver_optimizers.weights import Weights, add_scaled
from pserver_proto.model.placement import Block
from pserver_proto.model.specs import MASTER, STEP, WEIGHTS
from pserver_proto.model.tensors import Array
from pserver_proto.wire.frames import Scratch

Span = tuple[int, int]  # blocks first:end of a slab
T = TypeVar("T")

_SHARE = operator.itemgetter(0)


@dataclass(slots=True)
class Gradient:
    """One push's gradient for a slab. Each span has an optimizer, as the push set it, and a part.

    A lane's gradients share their `spans` and `optimizers`, so `add` only to lists of your own.
    `echo` asks for the new weights to be written over the parts, which saves a pass. If the update
    does so, it marks the gradient `echoed`.
    """

    spans: list[Span]
    optimizers: list[Optimizer]
    parts: list[Array]
    magnitude: float = 0.0  # no value is larger. Only a mean of several gradients needs it
    echo: bool = False
    echoed: bool = False

    def add(self, span: Span, optimizer: Optimizer, part: Array) -> None:
        self.spans.append(span)
        self.optimizers.append(optimizer)
        self.parts.append(part)


class _ThreadScratch(Scratch, threading.local):
    pass


_sums = _ThreadScratch()


class Slab:
    """All blocks share a type and an optimizer. Callers check what they pass.

    Once threads share the slab, only the journal calls `write` and `apply`.
    """

    def __init__(self, blocks: Sequence[Block], device: Device, overflows: Overflows) -> None:
        self.blocks = blocks
        self.spec = blocks[0].spec  # stands for all in type, optimizer and slots
        self.offsets = [0, *itertools.accumulate(block.size for block in blocks)]
        self.whole: list[Span] = [(0, len(blocks))]
        self._counts = [0] * len(blocks)
        self._weights = Weights(device, self.spec.dtype, self.spec.optimizer, self.offsets[-1])
        self._overflows = overflows
        self._lock = threading.Lock()

    def changing(self, action: str) -> threading.Lock:
        return self._lock

    def size(self, span: Span, slot: str = WEIGHTS) -> int:
        first, end = span
        return end - first if slot == STEP else self.offsets[end] - self.offsets[first]

    def split(self, spans: Sequence[Span], values: Array, slot: str = WEIGHTS) -> list[Array]:
        """Views of `values`, one for each span."""
        if len(spans) == 1:
            return [values]
        ends = itertools.accumulate((self.size(span, slot) for span in spans), initial=0)
        return [values[start:stop] for start, stop in itertools.pairwise(ends)]

    def read(self, spans: Sequence[Span], out: Array, slot: str = WEIGHTS) -> None:
        with self._lock:
            for (first, end), part in zip(spans, self.split(spans, out, slot), strict=True):
                if slot == STEP:
                    part[:] = self._counts[first:end]
                else:
                    self._weights.read(self.offsets[first], part, _state_name(slot))
            self._report_overflows()

    def write(self, spans: Sequence[Span], values: Array, slot: str = WEIGHTS) -> None:
        for (first, end), part in zip(spans, self.split(spans, values, slot), strict=True):
            if slot == STEP:
                self._counts[first:end] = part.tolist()
            else:
                self._weights.write(self.offsets[first], part, _state_name(slot))
                for block in self.blocks[first:end]:
                    self._overflows.forget(block.spec.name)

    def apply(self, update: Update) -> None:
        """Each gradient in `update` is a Gradient, whose values are used up. A block takes the
        optimizer of the first that covers it."""
        assert self.spec.optimizer
        shares = update.shares(mean=self.spec.optimizer.averages)
        if not shares:
            return
        if len(shares) > 1 and (self._are_huge(shares) or not self._are_alike(shares)):
            shares = [(1.0, total) for total in self._sum_apart(shares)]
        # The kernel adds the others to the heaviest, whose share cannot make a ratio overflow.
        scale, heaviest = max(shares, key=_SHARE)
        others = [(share / scale, g.parts) for share, g in shares if g is not heaviest]
        offsets, echo, optimizers = self.offsets, heaviest.echo, shares[0][1].optimizers
        for number, (first, end) in enumerate(heaviest.spans):
            values, base = heaviest.parts[number], offsets[first]
            for start, stop, count in _runs(self._counts[first:end], first):
                run = slice(offsets[start] - base, offsets[stop] - base)
                addends = tuple([(ratio, parts[number][run]) for ratio, parts in others])
                self._weights.update(
                    offsets[start],
                    values[run],
                    scale,
                    optimizers[number],
                    count,
                    echo=echo,
                    addends=addends,
                )
                self._counts[start:stop] = [count + 1] * (stop - start)
        for _, gradient in shares:
            gradient.echoed = echo and gradient.echo
        self._report_overflows()

    def _report_overflows(self) -> None:
        for state, indices in self._weights.take_overflows().items():
            for number in np.unique(np.searchsorted(self.offsets, indices, "right") - 1):
                self._overflows.in_parameter(self.blocks[number].spec, state)

    def _are_huge(self, shares: list[tuple[float, Gradient]]) -> bool:
        """Whether their mean could overflow if they were added first and scaled afterwards."""
        assert self.spec.optimizer
        total = sum([gradient.magnitude for _, gradient in shares])
        return self.spec.optimizer.averages and total > LARGEST[self._weights.dtype] / 2

    def _are_alike(self, shares: list[tuple[float, Gradient]]) -> bool:
        """Whether all cover the same blocks, in the type that the weights are stored in."""
        spans, dtype = shares[0][1].spans, self._weights.dtype
        for _, gradient in shares:
            if gradient.spans != spans or gradient.parts[0].dtype != dtype:
                return False
        return True

    def _sum_apart(self, shares: list[tuple[float, Gradient]]) -> list[Gradient]:
        """Their sum. Integers are only made alike, since the update must see where it wraps."""
        offsets, dtype = self.offsets, self._weights.dtype
        count = 1 if dtype in WORKING else len(shares)
        totals = _sums.take(count * offsets[-1] * dtype.itemsize).view(dtype).reshape(count, -1)
        totals[:] = 0
        for (share, gradient), total in zip(shares, itertools.cycle(totals)):
            for (first, end), part in zip(gradient.spans, gradient.parts, strict=True):
                add_scaled(total[offsets[first] : offsets[end]], part, share)
        if self._are_huge(shares):  # only rounding can take a mean beyond the largest number
            np.clip(totals, -LARGEST[dtype], LARGEST[dtype], out=totals)
        optimizers: list[Optimizer | None] = [None] * len(self.blocks)
        for _, gradient in reversed(shares):
            for (first, end), optimizer in zip(gradient.spans, gradient.optimizers, strict=True):
                optimizers[first:end] = [optimizer] * (end - first)
        unions = [Gradient([], [], []) for _ in totals]
        for first, end, chosen in _runs(optimizers, 0):
            if chosen:
                for union, total in zip(unions, totals, strict=True):
                    union.add((first, end), chosen, total[offsets[first] : offsets[end]])
        return unions


def _runs(items: list[T], first: int) -> Iterator[tuple[int, int, T]]:
    """Each run of equal items, which are numbered from `first`: its first, its end, the item."""
    for item, run in itertools.groupby(items):
        end = first + len(list(run))
        yield first, end, item
        first = end


def _state_name(slot: str) -> str | None:
    return None if slot in (WEIGHTS, MASTER) else slot
