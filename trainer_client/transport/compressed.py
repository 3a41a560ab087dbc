"""Payloads that send less by relying on what either end already has."""

import itertools
from collections.abc import Sequence

import numpy as np

from pserver_proto import lane_pb2 as pb
from pserver_proto.errors import PServerError
from pserver_proto.model.tensors import BYTE, FLOAT32, INT64, Array, DType
from pserver_proto.wire import int8
from pserver_proto.wire.messages import Outcome
from trainer_client.transport.payload import Payload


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


class HeldWeights(Payload):
    """Takes the replies to one read of one slab, step after step, and holds them until `deliver`.

    `lengths` are those of the parameters' pieces. With `is_rounded` it also keeps the trainer's
    rounded copy, to which the shard sends differences.
    """

    def __init__(self, lengths: Sequence[int], dtype: DType, *, is_rounded: bool) -> None:
        self._bounds = np.array([0, *itertools.accumulate(lengths)], INT64)
        self._values = np.empty(sum(lengths), dtype)
        self._rounded = np.empty_like(self._values) if is_rounded else None
        super().__init__([], dtype, self._values.nbytes)
        self._sizes = {self.size, int8.size_of_blocks(self._bounds) if is_rounded else self.size}
        self._stamp = self._base = 0  # of the last payload, and of the rounded copy
        self._is_difference = False

    def request_piece(self) -> bytes:
        return pb.Request(held=pb.Held(stamp=self._stamp, base=self._base)).SerializeToString()

    def expect(self, size: int) -> None:
        if size not in self._sizes:
            raise PServerError(f"a shard sent {size} bytes where {max(self._sizes)} were due")
        self.size, self._stamp = size, 0

    def direct_buffers(self) -> list[memoryview]:
        return [self._values.view(BYTE)[: self.size].data]

    def scatter(self, data: Array) -> None:
        self._values.view(BYTE)[: self.size] = data

    def note(self, reply: Outcome) -> None:
        if reply.stamp not in (0, self._stamp):
            self._stamp, self._is_difference = reply.stamp, bool(reply.base)

    def deliver(self, destination: Payload) -> None:
        """Call it once the shard has answered a read of its weights, and not of a preview."""
        if self._rounded is not None and self._stamp != self._base:
            if self._is_difference:
                int8.add_decoded(self._values.view(BYTE), self._bounds, self._rounded)
            else:
                self._rounded[:] = self._values
            self._base = self._stamp
        destination.scatter((self._values if self._rounded is None else self._rounded).view(BYTE))
