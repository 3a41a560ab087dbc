"""The calls that carry a trainer's slabs, and what it keeps between steps to make them small."""

from collections.abc import Iterable

import numpy as np

from pserver_proto.lanes.payload import NOTHING, Call, Payload
from pserver_proto.model.specs import ParameterSpec
from pserver_proto.model.tensors import FLOAT32, Array, DType
from trainer_client.params import Destinations
from trainer_client.plans import PayloadLayout, Piece, Plan, SlabRequest, slices_of
from trainer_client.transport.compressed import HeldBlock, HeldWeights, Int8Gradient


class SlabCalls:
    """A reply is held aside, until `deliver`, if it is in int8 form or if the caller asks so."""

    def __init__(self) -> None:
        self._held: dict[tuple[Piece, DType, bool], HeldBlock] = {}  # by block and wire form
        # By name: what rounding has dropped so far, and what that becomes if the open push counts.
        self._residuals: dict[str, tuple[Array, Array]] = {}

    def for_plan(
        self, plan: Plan, flats: dict[str, Array], pulled: Destinations, *, holds: bool = False
    ) -> list[list[Call]]:
        pairs = zip(plan.requests, pulled.payloads(plan), strict=True)
        if holds or plan.has_int8:
            return [
                [
                    self.call(request, flats, None if holds else received)
                    for request, received in zip(*own, strict=True)
                ]
                for own in pairs
            ]
        fetch = slices_of(flats)  # the same, with less Python for each slab
        return [
            [
                Call(message, sent.load(fetch) if sent else NOTHING, received)
                for (_, message, sent, _), received in zip(*own, strict=True)
            ]
            for own in pairs
        ]

    def call(self, request: SlabRequest, flats: dict[str, Array], received: Payload | None) -> Call:
        """If `received` is None, the reply is held."""
        sent = self._gradient(request.sent, flats) if request.sent else NOTHING
        if request.received and (received is None or request.received.is_int8):
            held = self._held_for(request.received)
            return Call(request.message + held.request_piece(), sent, held)
        return Call(request.message, sent, received or NOTHING)

    def _gradient(self, layout: PayloadLayout, flats: dict[str, Array]) -> Payload:
        if not layout.is_int8:
            return layout.load(slices_of(flats))
        pieces = []
        for name, start, stop in layout.pieces:
            flat = flats[name]
            if name not in self._residuals:
                self._residuals[name] = np.zeros(len(flat), FLOAT32), np.zeros(len(flat), FLOAT32)
            residual, dropped = self._residuals[name]
            pieces.append((flat[start:stop], residual[start:stop], dropped[start:stop]))
        return Int8Gradient(pieces)

    def _held_for(self, layout: PayloadLayout) -> HeldWeights:
        blocks = []
        for piece in layout.pieces:
            key = piece, layout.dtype, layout.is_int8
            if (held := self._held.get(key)) is None:
                _, start, stop = piece
                held = self._held[key] = HeldBlock(stop - start, *key[1:])
            blocks.append(held)
        return HeldWeights(blocks, layout.size)

    def deliver(self, plan: Plan, pulled: Destinations, *, holds: bool = False) -> None:
        """Put the held replies to `for_plan`'s calls where they belong."""
        if holds or plan.has_int8:
            for own in zip(plan.requests, pulled.payloads(plan), strict=True):
                for (_, _, _, layout), destination in zip(*own, strict=True):
                    if layout and (holds or layout.is_int8):
                        self._held_for(layout).deliver(destination.parts)
                        destination.note_filled()

    def advance_residuals(
        self, specs: Iterable[ParameterSpec], weight: float, factor: float
    ) -> None:
        """Call it once the shards have taken a push of these parameters, clipped by `factor`."""
        for spec in specs if self._residuals else ():
            pair = self._residuals.get(spec.name)
            if pair and spec.optimizer and (weight or not spec.optimizer.averages):
                spent, dropped = pair
                if factor != 1 and spec.optimizer.averages:
                    dropped *= factor  # or a spike's remainder would reach the next step whole
                self._residuals[spec.name] = dropped, spent
