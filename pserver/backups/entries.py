"""What a primary sends to a backup, over a lane that it opens to it.

An entry names a method of `Replay`, with keyword arguments and arrays. A frame's message is a JSON
list of entries, each [name, keywords, [[type code, *shape], ...]], and its payload has their
arrays, each filled up to a multiple of 64 bytes. The reply says that the backup has applied them.

Daemons of different releases meet during an upgrade, so a change here needs a new VERSION.
"""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message

from pserver_optimizers.device import Addends
from pserver_optimizers.weights import sum_into
from pserver_proto.lanes.payload import Payload
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model.tensors import BYTE, Array, dtype_code, dtype_from_code

VERSION = 1

_PADDING = np.zeros(64, BYTE)
_PIECE = "piece"  # of an entry that no frame would hold
_PIECE_BYTES = MAX_MESSAGE_BYTES // 2
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Borrowed(NamedTuple):
    """Stands for a flat array that is valid only for now: `values`, plus any `addends`."""

    values: Array
    addends: Addends = ()

    def write(self, data: Array) -> Array:
        sum_into(data.view(self.values.dtype), self.values, self.addends)
        return data


class Entry(NamedTuple):
    head: bytes
    parts: list[Array | Borrowed]  # the arrays are of bytes
    size: int

    @property
    def is_borrowed(self) -> bool:
        return bool(self.parts) and isinstance(self.parts[0], Borrowed)

    def owned(self) -> "Entry":
        return self._replace(
            parts=[_Parts(self.parts, self.size).gather(np.empty(self.size, BYTE))]
        )


class Command(NamedTuple):
    name: str
    keywords: dict[str, Any]
    arrays: list[Any]

    def encode(self, **more: Any) -> Entry:
        """The entry refers to the arrays. Unless all are Borrowed, none may change any more."""
        parts, kinds, size = [], [], 0
        for item in self.arrays:
            array = item.values if isinstance(item, Borrowed) else np.ascontiguousarray(item)
            kinds.append((dtype_code(array.dtype), *array.shape))
            parts.append(item if isinstance(item, Borrowed) else array.reshape(-1).view(BYTE))
            if rest := -array.nbytes % len(_PADDING):
                parts.append(_PADDING[:rest])
            size += array.nbytes + rest
        return Entry(_encode((self.name, self.keywords | more, kinds)).encode(), parts, size)


def command(name: str, /, *arrays: Array | Borrowed, **keywords: Any) -> Command:
    return Command(name, keywords, [*arrays])


class _Parts(Payload):
    """A lane gathers it as it is sent, so a sum is computed straight into the lane's buffer."""

    def __init__(self, parts: list[Array | Borrowed], size: int) -> None:
        super().__init__([], BYTE, size)
        self._parts = parts

    def direct_buffers(self) -> None:
        return None

    def gather(self, data: Array) -> Array:
        rest = data
        for part in self._parts:
            if isinstance(part, Borrowed):
                rest = rest[len(part.write(rest[: part.values.nbytes])) :]
            else:
                rest[: len(part)] = part
                rest = rest[len(part) :]
        return data


def as_array(message: Message) -> Array:
    return np.frombuffer(message.SerializeToString(), BYTE)


def in_pieces(entry: Entry) -> list[Entry]:
    """Entries that each fit a frame. The last has the head, and takes the others' bytes."""
    if entry.size <= _PIECE_BYTES:
        return [entry]
    data = _Parts(entry.parts, entry.size).gather(np.empty(entry.size, BYTE))
    starts = range(0, len(data), _PIECE_BYTES)
    pieces = [command(_PIECE, data[start : start + _PIECE_BYTES]).encode() for start in starts]
    return [*pieces, Entry(entry.head, [], 0)]


def to_frame(entries: Sequence[Entry]) -> tuple[bytes, Payload]:
    message = b"[%b]" % b",".join([entry.head for entry in entries])
    parts: list[Any] = [part for entry in entries for part in entry.parts if len(part)]
    size = sum([entry.size for entry in entries])
    return message, _Parts(parts, size) if entries[-1].is_borrowed else Payload(parts, BYTE, size)


class Decoder:
    def __init__(self) -> None:
        self._pieces: list[Array] = []

    def commands(self, message: bytes, payload: Array) -> Iterator[Command]:
        """Their arrays lie in `payload`."""
        for name, keywords, kinds in json.loads(message):
            if self._pieces and name != _PIECE:
                arrays, _ = _arrays(kinds, np.concatenate(self._pieces))
                self._pieces = []
            else:
                arrays, payload = _arrays(kinds, payload)
            if name == _PIECE:
                self._pieces.append(arrays[0].copy())
            else:
                yield Command(name, keywords, arrays)


def _arrays(kinds: list[list[int]], data: Array) -> tuple[list[Array], Array]:
    """With the rest of `data`."""
    arrays = []
    for code, *shape in kinds:
        dtype = dtype_from_code(code)
        size = math.prod(shape) * dtype.itemsize
        arrays.append(data[:size].view(dtype).reshape(shape))
        data = data[size + -size % len(_PADDING) :]
    return arrays, data
