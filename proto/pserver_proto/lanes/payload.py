"""A frame's payload, as pieces of the caller's own arrays."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pserver_proto.errors import PServerError
from pserver_proto.model.tensors import BYTE, Array, DType
from pserver_proto.wire.messages import Outcome

# For many smaller pieces than this, one copy is cheaper than handing each to a socket.
_DIRECT_PART_BYTES = 16 << 10
_MAX_BUFFERS = 256  # a socket takes 1,024 in one call


class Payload:
    """`parts` are flat and contiguous. They lie end to end on the wire, cast to `dtype`.

    Lanes use only `size` and the methods, so a subclass may lay its bytes out in any way.
    """

    __slots__ = ("dtype", "parts", "size")

    def __init__(self, parts: list[Array], dtype: DType, size: int) -> None:
        self.parts, self.dtype = parts, dtype
        self.size = size  # in bytes, on the wire

    def direct_buffers(self) -> list[memoryview] | None:
        """The parts' own memory, if a socket can use it as it is."""
        if len(self.parts) > 2 + self.size // _DIRECT_PART_BYTES or any(
            p.dtype != self.dtype for p in self.parts
        ):
            return None
        return [part.view(BYTE).data for part in self.parts]

    def gather(self, data: Array) -> Array:
        if len(self.parts) == 1:
            data.view(self.dtype)[:] = self.parts[0]
        elif self.parts:
            np.concatenate(self.parts, out=data.view(self.dtype), casting="unsafe")
        return data

    def expect(self, size: int) -> None:
        if size != self.size:
            raise PServerError(f"a shard sent {size} bytes where {self.size} were due")

    def scatter(self, data: Array) -> None:
        values, start = data.view(self.dtype), 0
        for part in self.parts:
            stop = start + len(part)
            part[:] = values[start:stop]
            start = stop

    def note_filled(self) -> None:
        """Called whenever all of its bytes have been written."""

    def note(self, reply: Outcome) -> None:
        """Called after the payload, if any, of a reply that has a message."""

    def forget(self) -> None:
        """Called if the request is sent again although it has had a reply."""


NOTHING = Payload([], BYTE, 0)


class Inbox(Payload):
    """Takes a reply of any size, as the bytes `data`."""

    def __init__(self) -> None:
        super().__init__([], BYTE, 0)
        self.data: Array = np.empty(0, BYTE)

    def direct_buffers(self) -> None:
        return None

    def expect(self, size: int) -> None:
        pass

    def scatter(self, data: Array) -> None:
        self.data = data.copy()

    def forget(self) -> None:
        self.data = np.empty(0, BYTE)


class Joined(Payload):
    """Payloads end to end."""

    def __init__(self, payloads: list[Payload]) -> None:
        self._payloads = [payload for payload in payloads if payload.size]
        super().__init__([], BYTE, sum([payload.size for payload in payloads]))

    @staticmethod
    def of(payloads: list[Payload]) -> Payload:
        return payloads[0] if len(payloads) == 1 else Joined(payloads)

    def direct_buffers(self) -> list[memoryview] | None:
        buffers: list[memoryview] = []
        for payload in self._payloads:
            if (own := payload.direct_buffers()) is None or len(buffers) > _MAX_BUFFERS:
                return None
            buffers += own
        return buffers

    def _spread(self, data: Array) -> Iterator[tuple[Payload, Array]]:
        start = 0
        for payload in self._payloads:
            yield payload, data[start : start + payload.size]
            start += payload.size

    def gather(self, data: Array) -> Array:
        for payload, own in self._spread(data):
            payload.gather(own)
        return data

    def scatter(self, data: Array) -> None:
        for payload, own in self._spread(data):
            payload.scatter(own)


def payload_of(array: Array) -> Payload:
    return Payload([array], array.dtype, array.nbytes)


class Call(NamedTuple):
    """One request, and where its reply's payload goes."""

    message: bytes
    sent: Payload = NOTHING
    received: Payload = NOTHING
