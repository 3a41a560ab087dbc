"""The blocks that a request names, checked against the model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pserver.storage.gradients import Span
from pserver.storage.model import Model
from pserver.storage.slab import Slab
from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model import tensors
from pserver_proto.model.placement import Block
from pserver_proto.model.tensors import (
    BYTE,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    decode,
    magnitude,
    require_finite,
)
from pserver_proto.wire import int8, masks
from pserver_proto.wire.frames import Scratch


@dataclass(frozen=True, slots=True)
class Selection:
    number: int
    slab: Slab
    spans: list[Span]
    groups: list[int]  # for each span, its number among the push's settings
    slot: str
    dtype: DType  # the payload's
    size: int  # in values
    is_cast: bool  # whether `dtype` is another float type than the slab's
    is_int8: bool  # whether the payload is in int8 form, or is of the rounded copy
    is_masked: bool
    is_sparse: bool  # whether the payload is in sparse form
    layout: tuple[object, ...]  # equal for selections whose payloads correspond

    def __str__(self) -> str:
        return self.slab.name(self.spans)

    def gradient(self, payload: Array, scratch: Scratch) -> tuple[Array, float]:
        """The checked values, and their `magnitude`. They lie in `payload` or in `scratch`."""
        if self.slot or (self.is_cast and self.dtype == FLOAT64):  # a cast could make an infinity
            raise InvalidArgumentError(f"{self} cannot take a {self.dtype} gradient there")
        values = (
            self._expand(payload, scratch) if self.is_int8 else self._decode(payload, "gradient")
        )
        if not math.isfinite(bound := magnitude(values)):
            for (spec, number, *_), part in self._by_block(values):
                require_finite(part, f"block {number} of the gradient of parameter {spec.name}")
        return values, bound

    def new_values(self, payload: Array) -> tuple[Array, Array | None]:
        """The checked values, and for a masked write which of them count."""
        if self.is_masked:
            values, mask = masks.decode(payload, self.dtype, self.size, f"the edit of {self}")
        else:
            values, mask = self._decode(payload, self.slot or "value"), None
        try:
            self.slab.spec.check_values(values, self.slot)
        except InvalidArgumentError:  # search again by block, to name the right parameter
            for (spec, number, *_), part in self._by_block(values):
                spec.check_values(part, self.slot, f"block {number} of ")
            raise
        return values, mask

    def _decode(self, payload: Array, what: str) -> Array:
        if len(payload) == self.size * self.dtype.itemsize:
            return payload.view(self.dtype)
        return decode(payload, self.dtype, self.size, f"the {what} of {self}")

    def _expand(self, payload: Array, scratch: Scratch) -> Array:
        bounds = self.slab.bounds(self.spans)
        decode(payload, BYTE, int8.size_of_blocks(bounds), f"the int8 gradient of {self}")
        values = scratch.take(self.size * FLOAT32.itemsize).view(FLOAT32)
        values[:] = 0
        int8.add_decoded(payload, bounds, values)
        return values

    def _by_block(self, values: Array) -> Iterator[tuple[Block, Array]]:
        singles = [(at, at + 1) for span in self.spans for at in range(*span)]
        parts = self.slab.split(singles, values, self.slot)
        return zip([self.slab.blocks[at] for at, _ in singles], parts, strict=True)


def select(model: Model, blocks: pb.Blocks, what: str, *, casts: bool = True) -> Selection:
    number, slot, dtype = blocks.slab, blocks.slot, tensors.dtype_from_code(blocks.dtype)
    slab, spans = model.slab(number), [(span.first, span.end) for span in blocks.spans]
    if not spans:
        raise InvalidArgumentError(f"a request names no block of slab {number}")
    edges: list[int] = []  # of the spans, with those that touch joined
    for first, end in spans:
        if not (edges[-1] if edges else 0) <= first < end <= len(slab.blocks):
            raise InvalidArgumentError(f"blocks {first}:{end} do not fit slab {number}")
        if edges and edges[-1] == first:
            edges[-1] = end
        else:
            edges += first, end
    spec = slab.blocks[edges[0]].spec
    if slot not in spec.slots:
        raise InvalidArgumentError(f"slot {slot!r} of parameter {spec.name} does not exist")
    spec.check_type(dtype, what, slot, casts=casts)
    if blocks.int8 and not (casts and spec.optimizer and dtype == FLOAT32 and not slot):
        raise InvalidArgumentError(f"the {what} of parameter {spec.name} has no int8 form")
    if blocks.masked and (casts or slot):
        raise InvalidArgumentError(f"the {what} of parameter {spec.name} cannot be masked")
    if blocks.sparse and (blocks.int8 or what != "gradient"):
        raise InvalidArgumentError(f"the {what} of parameter {spec.name} has no sparse form")
    return Selection(
        number=number,
        slab=slab,
        spans=spans,
        groups=[span.settings for span in blocks.spans],
        slot=slot,
        dtype=dtype,
        size=sum(slab.size(span, slot) for span in spans),
        is_cast=dtype != spec.slots[slot],
        is_int8=blocks.int8,
        is_masked=blocks.masked,
        is_sparse=blocks.sparse,
        layout=(number, slot, dtype, blocks.int8, *edges),
    )
