"""A run of blocks that is locked, updated and sent as one."""

import itertools
import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pserver.logic.round import Update
from pserver_optimizers import Optimizer
from pserver_optimizers.devices import Device
from pserver_optimizers.weights import Weights, add_scaled
from pserver_proto.frames import Scratch
from pserver_proto.placement import Block
from pserver_proto.specs import MASTER, STEP, WEIGHTS
from pserver_proto.tensors import Array

Span = tuple[int, int]  # blocks first:end of a slab


class Piece(NamedTuple):
    """A gradient for blocks first:end, and the optimizer as its push has set it."""

    first: int
    end: int
    optimizer: Optimizer
    values: Array


@dataclass(slots=True)
class Gradient:
    """One push's gradient for a slab. `echo` asks for the new weights to be written over it, which
    saves a pass. The update does so for at most one gradient, and marks that one `echoed`."""

    pieces: list[Piece]
    echo: bool = False
    echoed: bool = False

    def spans(self) -> list[Span]:
        return [piece[:2] for piece in self.pieces]


class _ThreadScratch(Scratch, threading.local):
    pass


_sums = _ThreadScratch()


class Slab:
    """All blocks share a type and an optimizer. Thread-safe; callers check what they pass."""

    def __init__(self, blocks: Sequence[Block], device: Device) -> None:
        self.blocks = blocks
        self.spec = blocks[0].spec  # stands for all in type, optimizer and slots
        self.offsets = [0, *itertools.accumulate(block.size for block in blocks)]
        self.whole: list[Span] = [(0, len(blocks))]
        self._counts = [0] * len(blocks)
        self._weights = Weights(device, self.spec.dtype, self.spec.optimizer, self.offsets[-1])
        self._lock = threading.Lock()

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

    def write(self, spans: Sequence[Span], values: Array, slot: str = WEIGHTS) -> None:
        with self._lock:
            for (first, end), part in zip(spans, self.split(spans, values, slot), strict=True):
                if slot == STEP:
                    self._counts[first:end] = part.tolist()
                else:
                    self._weights.write(self.offsets[first], part, _state_name(slot))

    def apply(self, update: Update) -> None:
        """Each gradient in `update` is a Gradient, whose values are used up."""
        assert self.spec.optimizer
        shares = update.shares(mean=self.spec.optimizer.averages)
        if not shares:
            return
        scale, gradient = shares[0] if len(shares) == 1 else self._sum(shares)
        with self._lock:
            for piece in gradient.pieces:
                self._step(piece, scale, gradient.echo)
        gradient.echoed = gradient.echo

    def _sum(self, shares: list[tuple[float, Gradient]]) -> tuple[float, Gradient]:
        """One share from many. A block takes the optimizer of the first that covers it."""
        scale, heaviest = max(shares, key=operator.itemgetter(0))
        spans = heaviest.spans()
        if heaviest.pieces[0].values.dtype != self._weights.dtype or any(
            gradient.spans() != spans for _, gradient in shares
        ):
            return 1.0, self._sum_apart(shares)
        for share, gradient in shares:  # in place, which saves a pass
            if gradient is not heaviest:
                for total, piece in zip(heaviest.pieces, gradient.pieces, strict=True):
                    add_scaled(total.values, piece.values, share / scale, fresh=False)
        if heaviest is not shares[0][1]:
            pairs = zip(shares[0][1].pieces, heaviest.pieces, strict=True)
            heaviest.pieces = [leading._replace(values=own.values) for leading, own in pairs]
        return scale, heaviest

    def _sum_apart(self, shares: list[tuple[float, Gradient]]) -> Gradient:
        offsets, dtype = self.offsets, self._weights.dtype
        total = _sums.take(offsets[-1] * dtype.itemsize).view(dtype)
        total[:] = 0
        for share, gradient in shares:
            for first, end, _, values in gradient.pieces:
                add_scaled(total[offsets[first] : offsets[end]], values, share, fresh=False)
        runs = self._union(shares)
        return Gradient([Piece(a, b, rule, total[offsets[a] : offsets[b]]) for a, b, rule in runs])

    def _union(self, shares: list[tuple[float, Gradient]]) -> list[tuple[int, int, Optimizer]]:
        optimizers: list[Optimizer | None] = [None] * len(self.blocks)
        for _, gradient in reversed(shares):
            for first, end, optimizer, _ in gradient.pieces:
                optimizers[first:end] = [optimizer] * (end - first)
        runs, first = [], 0
        for chosen, run in itertools.groupby(optimizers):
            end = first + len(list(run))
            if chosen:
                runs.append((first, end, chosen))
            first = end
        return runs

    def _step(self, piece: Piece, scale: float, echo: bool) -> None:
        """One kernel call for each run of blocks that have had equally many updates."""
        first, base = piece.first, self.offsets[piece.first]
        for count, run in itertools.groupby(self._counts[first : piece.end]):
            end = first + len(list(run))
            start, stop = self.offsets[first], self.offsets[end]
            gradient = piece.values[start - base : stop - base]
            self._weights.update(start, gradient, scale, piece.optimizer, count, echo=echo)
            self._counts[first:end] = [count + 1] * (end - first)
            first = end


def _state_name(slot: str) -> str | None:
    return None if slot in (WEIGHTS, MASTER) else slot
