"""A run of blocks that is locked, updated and sent as one."""

import itertools
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from pserver.logic.round import Mean, Update
from pserver.storage.gradients import Gradient, Shares, Span, alike_shares, by_heaviest, runs
from pserver.storage.memory import Budget
from pserver.storage.overflows import Overflows
from pserver.storage.rounded import Fill, RoundedCopy, bounds_of
from pserver_optimizers import Optimizer
from pserver_optimizers.device import Addends
from pserver_optimizers.devices import Device
from pserver_optimizers.dtypes import WORKING
from pserver_optimizers.weights import Weights, sum_into
from pserver_proto.lane_pb2 import Held
from pserver_proto.model import clipping
from pserver_proto.model.placement import Block
from pserver_proto.model.specs import MASTER, STEP, WEIGHTS
from pserver_proto.model.tensors import Array, DType
from pserver_proto.wire.frames import NO_BYTES, ReplyBuffer

_stamps = itertools.count(secrets.randbits(62) + 1)  # no other daemon has used these


class Stamped(NamedTuple):
    """The answer to a read with `held`, as lane.proto's Reply has it."""

    stamp: int = 0
    base: int = 0
    data: Array = NO_BYTES


class BlockCopy(NamedTuple):
    slots: dict[str, Array]  # as `Slab.slots` gives them
    writes: int


class _Kept(NamedTuple):
    """The latest trial's mean, and the stamp that the weights get if it is applied unclipped."""

    update: Update
    stamp: int


class Slab:
    """All blocks share a type and an optimizer. Callers check what they pass.

    Once threads share the slab, only the journal calls the methods that write or apply.
    """

    kind = "slab"

    def __init__(
        self,
        number: int,
        blocks: Sequence[Block],
        device: Device,
        budget: Budget,
        overflows: Overflows,
    ) -> None:
        self.number, self.blocks = number, blocks
        self.spec = blocks[0].spec  # stands for all in type, optimizer and slots
        self.offsets = [0, *itertools.accumulate(block.size for block in blocks)]
        self.whole: list[Span] = [(0, len(blocks))]
        self.writes = [0] * len(blocks)  # of each block's weights
        self.changes = 0  # to weights or state
        self._counts = [0] * len(blocks)
        self._weights = Weights(device, self.spec.dtype, self.spec.optimizer, self.offsets[-1])
        self._budget, self._overflows = budget, overflows
        self._averages = bool(self.spec.optimizer and self.spec.optimizer.averages)
        self._lock = threading.Lock()
        self.stamp = next(_stamps)
        # These two copies of the weights exist only once a trainer has needed them.
        self._mean: Array | None = None
        self.rounded: RoundedCopy | None = None
        self._kept: _Kept | None = None

    def __str__(self) -> str:
        return self.name(self.whole)

    def name(self, spans: Sequence[Span]) -> str:
        first, last = self.blocks[spans[0][0]].spec.name, self.blocks[spans[-1][1] - 1].spec.name
        return f"parameter {first}" if first == last else f"parameters {first} to {last}"

    def changing(self, action: str) -> threading.Lock:
        return self._lock

    def size(self, span: Span, slot: str = WEIGHTS) -> int:
        first, end = span
        return end - first if slot == STEP else self.offsets[end] - self.offsets[first]

    def bounds(self, spans: Sequence[Span]) -> Array:
        return bounds_of(self.offsets, spans)

    def split(self, spans: Sequence[Span], values: Array, slot: str = WEIGHTS) -> list[Array]:
        """Views of `values`, one for each span."""
        if len(spans) == 1:
            return [values]
        ends = itertools.accumulate((self.size(span, slot) for span in spans), initial=0)
        return [values[start:stop] for start, stop in itertools.pairwise(ends)]

    def read(self, spans: Sequence[Span], out: Array, slot: str = WEIGHTS) -> None:
        with self._lock:
            self._read(spans, out, slot)

    def _read(self, spans: Sequence[Span], out: Array, slot: str = WEIGHTS) -> None:
        for (first, end), part in zip(spans, self.split(spans, out, slot), strict=True):
            if slot == STEP:
                part[:] = self._counts[first:end]
            else:
                self._weights.read(self.offsets[first], part, _state_name(slot))
        self._report_overflows()

    def read_news(
        self,
        spans: Sequence[Span],
        dtype: DType | None,
        held: Held,
        buffer: ReplyBuffer,
        after: Update | None = None,
    ) -> Stamped:
        """What a reader lacks of the weights, or of the rounded copy if `dtype` is None.

        With `after`, the update of a Mean, it is a preview, unless the slab has changed since.
        """
        with self._lock:
            stamp, fill = self.stamp, cast(Fill, self._read)
            if after is not None:
                if not self._kept or self._kept.update is not after:
                    return Stamped()
                stamp, fill = (
                    self._kept.stamp,
                    lambda at, out: self._preview(after, at, self.split(at, out)),
                )
            if stamp in (held.stamp, held.base):
                return Stamped(stamp)
            if dtype is not None:
                data = buffer(sum(map(self.size, spans)) * dtype.itemsize)
                fill(spans, data.view(dtype))
                return Stamped(stamp, 0, data)
            rounded = self.keep_rounded()
            if after is not None or not rounded.stamp:
                rounded.catch_up(self.stamp, self._read)
            return Stamped(stamp, *rounded.reply(spans, stamp, fill, held.base, buffer))

    def keep_rounded(self) -> RoundedCopy:
        self.rounded = self.rounded or RoundedCopy(self.offsets, self._budget, str(self))
        return self.rounded

    def _preview(self, update: Update, spans: Sequence[Span], parts: list[Array]) -> None:
        assert self._mean is not None
        offsets = self.offsets
        rules: list[tuple[float, Optimizer] | None] = [None] * len(self.blocks)
        for scale, gradient in update.gradients:
            for (first, end), optimizer in zip(gradient.spans, gradient.optimizers, strict=True):
                rules[first:end] = [(scale, optimizer)] * (end - first)
        steps = [*zip(rules, self._counts, strict=True)]
        for (first, end), part in zip(spans, parts, strict=True):
            for start, stop, (rule, count) in runs(steps[first:end], first):
                at = offsets[start]
                values = part[at - offsets[first] : offsets[stop] - offsets[first]]
                if rule:
                    self._weights.preview(at, self._mean[at : offsets[stop]], *rule, count, values)
                else:
                    self._weights.read(at, values)

    def write(self, spans: Sequence[Span], values: Array, slot: str = WEIGHTS) -> None:
        self._kept, self.changes = None, self.changes + 1
        if _state_name(slot) is None:
            self.stamp = next(_stamps)
            if self.rounded:
                self.rounded.stamp = 0
            for first, end in spans:
                self.writes[first:end] = [count + 1 for count in self.writes[first:end]]
        for (first, end), part in zip(spans, self.split(spans, values, slot), strict=True):
            if slot == STEP:
                self._counts[first:end] = part.tolist()
            else:
                self._weights.write(self.offsets[first], part, _state_name(slot))
                for block in self.blocks[first:end]:
                    self._overflows.forget(block.spec.name)

    def write_masked(self, spans: Sequence[Span], values: Array, mask: Array) -> None:
        """The other weights stay as they are, in a half type with their float32 digits."""
        merged = np.empty(len(values), self._weights.dtype)
        self._read(spans, merged)
        merged[mask] = values[mask]
        self.write(spans, merged)

    def apply(self, update: Update) -> None:
        """Each gradient in `update` is a Gradient, whose values are used up. A block takes the
        optimizer of the first that covers it."""
        if shares := self._shares(update):
            self._advance_stamp(update)
            self._update(shares, update.factor)

    def apply_means(self, update: Update) -> None:
        """`apply` for what `average` has kept: a scale and a Gradient for each part."""
        if update.gradients:
            self._advance_stamp(update)
        for share in update.gradients:
            self._update([share], update.factor)

    def _advance_stamp(self, update: Update) -> None:
        if self.rounded:
            self.rounded.catch_up(self.stamp, self._read)
        kept, self._kept = self._kept, None
        self.stamp = kept.stamp if kept and kept.update == update else next(_stamps)

    def _update(self, shares: Shares, factor: float) -> None:
        self.changes += 1
        scale, heaviest, others = by_heaviest(shares, factor if self._averages else 1.0)
        offsets, echo, optimizers = self.offsets, heaviest.echo, shares[0][1].optimizers
        for number, (first, end) in enumerate(heaviest.spans):
            values, base = heaviest.parts[number], offsets[first]
            for start, stop, count in runs(self._counts[first:end], first):
                run = slice(offsets[start] - base, offsets[stop] - base)
                addends = tuple([(ratio, other.parts[number][run]) for ratio, other in others])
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

    def sum_of(self, update: Update) -> tuple[float, Gradient, list[Addends]] | None:
        """A scale, a gradient and each part's addends. `apply_means` does with their sum just what
        `apply` does with the update."""
        if not (shares := self._shares(update)):
            return None
        scale, heaviest, others = by_heaviest(shares, 1.0)
        gradient = Gradient(heaviest.spans, shares[0][1].optimizers, heaviest.parts)
        return scale, gradient, [_addends(others, number) for number in range(len(heaviest.parts))]

    def stamp_after(self, update: Update) -> int:
        """What `stamp` will be if the next change applies this update to any block."""
        if not self._kept or self._kept.update != update:
            self._kept = _Kept(update, next(_stamps))
        return self._kept.stamp

    def slots(self) -> dict[str, Array]:
        """Copies that `write` can restore exactly. Call it with the lock."""
        kinds, copies = self.spec.slots, {}
        for slot in [slot for slot in kinds if slot != WEIGHTS or MASTER not in kinds]:
            copies[slot] = np.empty(self.size(self.whole[0], slot), kinds[slot])
            self._read(self.whole, copies[slot], slot)
        return copies

    def copy_blocks(self) -> dict[Block, BlockCopy]:
        """`slots`, block by block."""
        spans = [(position, position + 1) for position in range(len(self.blocks))]
        parts = {slot: self.split(spans, values, slot) for slot, values in self.slots().items()}
        return {
            block: BlockCopy({slot: own[at] for slot, own in parts.items()}, self.writes[at])
            for at, block in enumerate(self.blocks)
        }

    def set_blocks(self, copies: Sequence[BlockCopy]) -> None:
        for slot in sorted(copies[0].slots):
            self.write(self.whole, np.concatenate([copy.slots[slot] for copy in copies]), slot)
        self.writes = [copy.writes for copy in copies]

    def release(self) -> None:
        """Free its values now, whoever still refers to the slab."""
        vars(self).pop("_weights", None)
        self._mean = self.rounded = self._kept = None

    def _shares(self, update: Update) -> Shares:
        return alike_shares(update, self.offsets, self._weights.dtype, mean=self._averages)

    def average(self, update: Update, earlier: Mean | None, *, measures: bool) -> Mean:
        """What `apply` would make of the gradients, joined to the `earlier` Mean of other blocks.

        It changes no weight, and writes over any other Mean. With `measures`, it has its squares.
        """
        dtype, offsets = self._weights.dtype, self.offsets
        earlier = earlier or Mean(self.apply_means, Update([], 1.0), [])
        gradients, squares = [*earlier.update.gradients], [*earlier.squares]
        if dtype not in WORKING:  # integers stay apart, as in `alike_shares`
            gradients += [
                (w, replace(g, parts=[*map(np.copy, g.parts)])) for w, g in update.gradients
            ]
            return Mean(self.apply, update._replace(gradients=gradients), [])
        if not (terms := self.sum_of(update)):
            return earlier
        scale, heaviest, addends = terms
        with self._lock:
            if self._mean is None:
                self._budget.claim(offsets[-1] * dtype.itemsize, f"the mean gradient of {self}")
                self._mean = np.empty(offsets[-1], dtype)
            parts = [self._mean[offsets[first] : offsets[end]] for first, end in heaviest.spans]
            for summands in zip(parts, heaviest.parts, addends, strict=True):
                sum_into(*summands)
            gradients.append((scale, replace(heaviest, parts=parts)))
            if measures and self._averages:
                for span, total in zip(heaviest.spans, parts, strict=True):
                    squares += clipping.squares(total, self.bounds([span]), scale)
            kept = self._kept  # the previews of earlier parts stand, unless a write came between
            stamp = kept.stamp if kept and kept.update is earlier.update else next(_stamps)
            self._kept = _Kept(Update(gradients, 1.0), stamp)
            self._echo_preview(self._kept, [g for _, g in update.gradients if g.echo])
            return Mean(self.apply_means, self._kept.update, squares)

    def _echo_preview(self, kept: _Kept, gradients: list[Gradient]) -> None:
        """Compute it once for all that are like the first. The others' lanes read their own."""
        for gradient in gradients:
            first = gradients[0]
            if gradient is first:
                self._preview(kept.update, first.spans, first.parts)
            elif (gradient.spans, gradient.parts[0].dtype) == (first.spans, first.parts[0].dtype):
                for part, previewed in zip(gradient.parts, first.parts, strict=True):
                    part[:] = previewed
            else:
                continue
            gradient.echoed, gradient.stamp = True, kept.stamp

    def _report_overflows(self) -> None:
        for state, indices in self._weights.take_overflows().items():
            for number in np.unique(np.searchsorted(self.offsets, indices, "right") - 1):
                self._overflows.in_parameter(self.blocks[number].spec, state)


def _addends(others: Shares, number: int) -> Addends:
    return tuple([(ratio, other.parts[number]) for ratio, other in others])


def _state_name(slot: str) -> str | None:
    return None if slot in (WEIGHTS, MASTER) else slot
