"""The gradients that one round brings for a slab, and their mean."""

import itertools
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pserver.logic.round import Update
from pserver_optimizers import Optimizer
from pserver_optimizers.dtypes import LARGEST, WORKING
from pserver_optimizers.weights import add_scaled
from pserver_proto.model.tensors import Array, DType
from pserver_proto.wire.frames import Scratch

Span = tuple[int, int]  # blocks first:end of a slab
T = TypeVar("T")

_SHARE = operator.itemgetter(0)


@dataclass(slots=True, eq=False)
class Gradient:
    """One push's gradient for a slab. Each span has an optimizer, as the push set it, and a part.

    A lane's gradients share their `spans` and `optimizers`, so `add` only to lists of your own.
    `echo` asks for the new weights to be written over the parts, which saves a pass. If the update
    does so, it marks the gradient `echoed`. A trial echoes its preview, with that `stamp`.
    """

    spans: list[Span]
    optimizers: list[Optimizer]
    parts: list[Array]
    magnitude: float = 0.0  # no value is larger. Only a mean of several gradients needs it
    echo: bool = False
    echoed: bool = False
    stamp: int = 0

    def add(self, span: Span, optimizer: Optimizer, part: Array) -> None:
        self.spans.append(span)
        self.optimizers.append(optimizer)
        self.parts.append(part)


Shares = list[tuple[float, Gradient]]


class ThreadScratch(Scratch, threading.local):
    pass


_sums = ThreadScratch()


def alike_shares(update: Update, offsets: Sequence[int], dtype: DType, *, mean: bool) -> Shares:
    """`Update.shares`, such that a kernel can add them. `offsets` are those of the slab's blocks,
    and `dtype` is what it stores. The result is valid until this thread's next call."""
    shares = update.shares(mean=mean)
    if len(shares) < 2:
        return shares
    # Whether their mean could overflow if they were added first and scaled afterwards.
    are_huge = mean and sum([g.magnitude for _, g in shares]) > LARGEST[dtype] / 2
    if are_huge or not _are_alike(shares, dtype):
        return [(1.0, total) for total in _sum_apart(shares, offsets, dtype, clips=are_huge)]
    return shares


def by_heaviest(shares: Shares, factor: float) -> tuple[float, Gradient, Shares]:
    """The terms of scale * (heaviest + ratio * other + ...), in which no ratio can overflow."""
    scale, heaviest = max(shares, key=_SHARE)
    return scale * factor, heaviest, [(s / scale, g) for s, g in shares if g is not heaviest]


def _are_alike(shares: Shares, dtype: DType) -> bool:
    """Whether all cover the same blocks, in that type."""
    spans = shares[0][1].spans
    for _, gradient in shares:
        if gradient.spans != spans or gradient.parts[0].dtype != dtype:
            return False
    return True


def _sum_apart(
    shares: Shares, offsets: Sequence[int], dtype: DType, *, clips: bool
) -> list[Gradient]:
    """Their sum. Integers are only made alike, since the update must see where it wraps."""
    count = 1 if dtype in WORKING else len(shares)
    totals = _sums.take(count * offsets[-1] * dtype.itemsize).view(dtype).reshape(count, -1)
    totals[:] = 0
    for (share, gradient), total in zip(shares, itertools.cycle(totals)):
        for (first, end), part in zip(gradient.spans, gradient.parts, strict=True):
            add_scaled(total[offsets[first] : offsets[end]], part, share)
    if clips:  # only rounding can take a mean beyond the largest number
        np.clip(totals, -LARGEST[dtype], LARGEST[dtype], out=totals)
    optimizers: list[Optimizer | None] = [None] * (len(offsets) - 1)
    for _, gradient in reversed(shares):
        for (first, end), optimizer in zip(gradient.spans, gradient.optimizers, strict=True):
            optimizers[first:end] = [optimizer] * (end - first)
    unions = [Gradient([], [], []) for _ in totals]
    for first, end, chosen in runs(optimizers, 0):
        if chosen:
            for union, total in zip(unions, totals, strict=True):
                union.add((first, end), chosen, total[offsets[first] : offsets[end]])
    return unions


def runs(items: list[T], first: int) -> Iterator[tuple[int, int, T]]:
    """Each run of equal items, which are numbered from `first`: its first, its end, the item."""
    for item, run in itertools.groupby(items):
        end = first + len(list(run))
        yield first, end, item
        first = end
