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

from pserver_proto.lanes.payload import Payload
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.model.tensors import BYTE, Array, dtype_code, dtype_from_code

VERSION = 1

_PADDING = np.zeros(64, BYTE)
_PIECE = "piece"  # of an entry that no frame would hold
_PIECE_BYTES = MAX_MESSAGE_BYTES // 2
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Entry(NamedTuple):
    head: bytes
    parts: list[Array]  # of bytes
    size: int


class Command(NamedTuple):
    name: str
    keywords: dict[str, Any]
    arrays: list[Array]

    def encode(self) -> Entry:
        """The entry refers to the arrays, which must not change any more."""
        parts, kinds = [], []
        for array in self.arrays:
            kinds.append((dtype_code(array.dtype), *array.shape))
            parts.append(np.ascontiguousarray(array).reshape(-1).view(BYTE))
            if rest := -array.nbytes % len(_PADDING):
                parts.append(_PADDING[:rest])
        return Entry(
            _encode((self.name, self.keywords, kinds)).encode(), parts, sum(map(len, parts))
        )


def command(name: str, /, *arrays: Array, **keywords: Any) -> Command:
    return Command(name, keywords, [*arrays])


def as_array(message: Message) -> Array:
    return np.frombuffer(message.SerializeToString(), BYTE)


def in_pieces(entry: Entry) -> list[Entry]:
    """Entries that each fit a frame. The last has the head, and takes the others' bytes."""
    if entry.size <= _PIECE_BYTES:
        return [entry]
    data = np.concatenate(entry.parts)
    starts = range(0, len(data), _PIECE_BYTES)
    pieces = [command(_PIECE, data[start : start + _PIECE_BYTES]).encode() for start in starts]
    return [*pieces, Entry(entry.head, [], 0)]


def to_frame(entries: Sequence[Entry]) -> tuple[bytes, Payload]:
    message = b"[%b]" % b",".join([entry.head for entry in entries])
    parts = [part for entry in entries for part in entry.parts if len(part)]
    return message, Payload(parts, BYTE, sum([entry.size for entry in entries]))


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
