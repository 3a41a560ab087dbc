"""The frame codec that all transports share. lane.proto describes the format."""

import mmap
import os
import struct
from collections.abc import Callable, Sequence

import numpy as np

from pserver_proto.errors import ExhaustedError, InvalidArgumentError
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model.tensors import BYTE, Array

HEAD_BYTES = 256  # the least size of a head; a longer message extends it
TICKET_BYTES = 16
RING_SLOTS = 2  # one for each end to work on; more would push each other out of the cache
SLOT_BYTES = 2 << 20
# Large arrays start 16 bytes into a page. AMD's processors copy to them at less than half of
# their speed from the start of a page, so the slots start elsewhere.
_RING_LEAD = 256
RING_BYTES = _RING_LEAD + RING_SLOTS * SLOT_BYTES
NO_BYTES: Array = np.empty(0, BYTE)

ReplyBuffer = Callable[[int], Array]  # gives room for a reply's payload of that many bytes

_PREFIX = struct.Struct("<III")
_GRPC_FIELD = b"\x0a"  # Frame.data
_MAX_FRAME_BYTES = MAX_MESSAGE_BYTES - 32


def check_frame_size(size: int) -> None:
    if size > _MAX_FRAME_BYTES:
        raise ExhaustedError(f"a frame of {size} bytes is past the limit of {_MAX_FRAME_BYTES}")


def encode_head(message: bytes, payload_size: int, in_ring: bool = False) -> bytes:
    """All of a frame but its payload."""
    return (_PREFIX.pack(len(message), payload_size, in_ring) + message).ljust(HEAD_BYTES, b"\0")


def decode_head(head: bytes, has_ring: bool) -> tuple[bytes, int, int, bool]:
    """From a frame's first HEAD_BYTES: the message so far, how many of its bytes are still to
    come, the payload's size, and whether the payload lies in the ring."""
    message_size, payload_size, in_ring = _PREFIX.unpack_from(head)
    if message_size + payload_size > SLOT_BYTES:
        check_frame_size(message_size + payload_size)
    if in_ring and (in_ring > 1 or not has_ring or payload_size > SLOT_BYTES):
        raise InvalidArgumentError("a frame's payload cannot lie where its prefix says")
    message = head[_PREFIX.size : _PREFIX.size + message_size]
    return message, message_size - len(message), payload_size, in_ring == 1


def encode_for_grpc(message: bytes, parts: Sequence[memoryview]) -> bytes:
    """A serialised Frame. Writing its one field here saves protobuf's copies of the payload."""
    head = encode_head(message, sum(map(len, parts)))
    size = len(head) + sum(map(len, parts))
    varint = bytearray()
    while size > 0x7F:
        varint.append(size & 0x7F | 0x80)
        size >>= 7
    varint.append(size)
    return b"".join([_GRPC_FIELD, varint, head, *parts])


def decode_from_grpc(frame: bytes) -> tuple[bytes, Array]:
    """The message and the payload of a serialised Frame. The payload may be unaligned."""
    start = 2
    while start < min(len(frame), 6) and frame[start - 1] & 0x80:
        start += 1
    head_end = start + HEAD_BYTES
    if frame[:1] != _GRPC_FIELD or len(frame) < head_end:
        raise InvalidArgumentError(f"a message of {len(frame)} bytes holds no frame")
    message, missing, payload_size, _ = decode_head(frame[start:head_end], has_ring=False)
    payload_start = head_end + missing
    if payload_start + payload_size != len(frame):
        raise InvalidArgumentError(
            f"a frame announces {payload_start + payload_size - start} bytes, "
            f"but has {len(frame) - start}"
        )
    payload = np.frombuffer(frame, BYTE, offset=payload_start)
    return message + frame[head_end:payload_start], payload


def map_ring(descriptor: int) -> list[Array]:
    """The ring's slots. The mapping lasts as long as any view of them."""
    if (size := os.fstat(descriptor).st_size) != RING_BYTES:
        raise OSError(f"the shard's ring has {size} bytes, and this client's {RING_BYTES}")
    memory = np.frombuffer(mmap.mmap(descriptor, RING_BYTES), BYTE, offset=_RING_LEAD)
    return list(memory.reshape(RING_SLOTS, SLOT_BYTES))


class Scratch:
    """A buffer that is reused, so that a step allocates nothing."""

    def __init__(self) -> None:
        self._kept = NO_BYTES

    def take(self, size: int) -> Array:
        """Page-aligned bytes, valid until the next call. An outsized request is not kept."""
        if size > SLOT_BYTES:
            return _pages(size)
        if size > len(self._kept):
            self._kept = _pages(SLOT_BYTES)
        return self._kept[:size]


def _pages(size: int) -> Array:
    # Unlike malloc's, these cost nothing until touched and go back to the system when freed.
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), BYTE)


def skip_bytes(buffers: list[memoryview], count: int) -> None:
    """Drop from the front of `buffers` what a socket has sent or filled."""
    while buffers and count >= len(buffers[0]):
        count -= len(buffers.pop(0))
    if count:
        buffers[0] = buffers[0][count:]
