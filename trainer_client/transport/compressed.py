"""Payloads that send less by relying on what either end already has."""

from collections.abc import Sequence

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.lanes.payload import Call, Payload, payload_of
from pserver_proto.model.tensors import BYTE, FLOAT32, Array, DType
from pserver_proto.wire import int8, sparse
from pserver_proto.wire.messages import Outcome

_SPARSE = pb.Request(gradient=pb.Blocks(sparse=True)).SerializeToString()
_SAMPLE_STEP = 509  # values; a prime, so that the sample keeps to no column


def without_zeros(call: Call) -> Call:
    """The call of a gradient, in sparse form if it is mostly zeros, as an embedding's is."""
    sent = call.sent
    sample = max(sent.parts, key=len)[::_SAMPLE_STEP] if sent.parts else ()
    if 2 * np.count_nonzero(sample) < len(sample):
        data = sparse.encode(sent.gather(np.empty(sent.size, BYTE)))
        if len(data) < sent.size:
            return Call(call.message + _SPARSE, payload_of(data), call.received)
    return call


class Int8Gradient(Payload):
    """Each of `pieces` is part of a gradient, its residual, and room for its next residual."""

    def __init__(self, pieces: list[tuple[Array, Array, Array]]) -> None:
        super().__init__([], BYTE, sum(int8.coded_size(len(piece[0])) for piece in pieces))
        self._pieces = pieces

    def direct_buffers(self) -> None:
        return None

    def gather(self, data: Array) -> Array:
        start = 0
        for gradient, residual, dropped in self._pieces:
            values, bounds = gradient.astype(FLOAT32, copy=False), np.array([0, len(gradient)])
            int8.encode_sum(values, residual, bounds, data[start:], dropped)
            start += int8.coded_size(len(values))
        return data


class HeldBlock:
    """What the latest reply brought for one block.

    With `is_rounded` it also keeps the trainer's rounded copy, to which shards send differences.
    """

    def __init__(self, length: int, dtype: DType, is_rounded: bool) -> None:
        self._values = np.empty(length, dtype)
        self._rounded = np.empty_like(self._values) if is_rounded else None
        self.whole = self._values.view(BYTE)
        self.difference = self.whole[: int8.coded_size(length)] if is_rounded else self.whole
        self.stamp = self.base = 0  # of the reply, and of the rounded copy
        self.is_difference = False

    def weights(self) -> Array:
        if self._rounded is None:
            return self._values
        if self.stamp != self.base:
            if self.is_difference:
                int8.add_decoded(self.difference, np.array([0, len(self._values)]), self._rounded)
            else:
                self._rounded[:] = self._values
            self.base = self.stamp
        return self._rounded


class HeldWeights(Payload):
    """Takes the reply to a read of these blocks, whose whole values have `size` bytes.

    Blocks outlast it, so previews of a slab's parts can answer for a later read of all of it.
    """

    def __init__(self, blocks: list[HeldBlock], size: int) -> None:
        super().__init__([], BYTE, size)
        self._blocks, self._whole_size = blocks, size

    def request_piece(self) -> bytes:
        stamp = _common({block.stamp for block in self._blocks})
        base = _common({block.base for block in self._blocks})
        return pb.Request(held=pb.Held(stamp=stamp, base=base)).SerializeToString()

    def expect(self, size: int) -> None:
        is_whole = size == self._whole_size
        self.parts = [block.whole if is_whole else block.difference for block in self._blocks]
        self.size = sum(map(len, self.parts))
        super().expect(size)
        for block in self._blocks:
            block.stamp = 0

    def note(self, reply: Outcome) -> None:
        for block in self._blocks:
            if reply.stamp not in (0, block.stamp):
                block.stamp, block.is_difference = reply.stamp, bool(reply.base)

    def deliver(self, destinations: Sequence[Array]) -> None:
        """Call it once the shard has answered a read of its weights, and not of a preview."""
        for block, destination in zip(self._blocks, destinations, strict=True):
            destination[:] = block.weights()


def _common(stamps: set[int]) -> int:
    return stamps.pop() if len(stamps) == 1 else 0
