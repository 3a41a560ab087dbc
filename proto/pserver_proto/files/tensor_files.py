"""safetensors files, read and written piece by piece so that memory stays bounded.

The safetensors library needs every tensor in memory to write a file, and does not fsync.
"""

import json
import math
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.files.locations import Location, open_to_read, read_start, replace_durably
from pserver_proto.model.tensors import BFLOAT16, BYTE, DTYPES, Array, DType
from pserver_proto.progress import Work

NO_PICKLES = "load it into the model with torch, or save it as safetensors"

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TORCH_SAVE_MAGIC = (b"PK\x03\x04", b"\x80\x02\x8a")  # a zip archive, and the older pickle
_TYPE_NAMES = {dtype: f"{dtype.kind.upper()}{dtype.itemsize * 8}" for dtype in DTYPES}
_TYPE_NAMES |= {BFLOAT16: "BF16", np.dtype(bool): "BOOL"}
_TYPES = {name: dtype for dtype, name in _TYPE_NAMES.items()}

Shapes = Mapping[str, tuple[DType, tuple[int, ...]]]


class Entry(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    offset: int  # from the start of the file

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


class Header:
    """What a file says of its tensors. `start` is all of the file up to the first of them."""

    def __init__(self, start: bytes, file_size: int) -> None:
        fields = dict(json.loads(start[_LENGTH.size :]))
        self.start, self.file_size = start, file_size
        self.entries = _entries(fields, len(start), file_size)
        noted = fields.get("__metadata__")
        pairs = noted.items() if isinstance(noted, dict) else ()
        self.metadata = {key: value for key, value in pairs if isinstance(value, str)}


class TensorFile:
    """An open file whose tensors are addressed as flat arrays. `work` counts their bytes."""

    def __init__(
        self, path: Location, file: IO[bytes], header: Header, work: Work | None = None
    ) -> None:
        self.path, self.file, self.header, self._work = path, file, header, work or Work()
        self.entries, self.metadata = header.entries, header.metadata

    @property
    def shapes(self) -> Shapes:
        return {name: (entry.dtype, entry.shape) for name, entry in self.entries.items()}

    def read(self, name: str, start: int, stop: int) -> Array:
        values = np.empty(stop - start, self.entries[name].dtype)
        self._seek(name, start, stop)
        if self.file.readinto(values.view(BYTE).data) != values.nbytes:  # type: ignore[attr-defined]
            raise InvalidArgumentError(f"{self.path} ends within tensor {name}")
        return values

    def write(self, name: str, start: int, values: Array) -> None:
        flat = np.ascontiguousarray(values, self.entries[name].dtype).reshape(-1)
        self._seek(name, start, start + flat.size)
        self.file.write(flat.view(BYTE).data)

    def _seek(self, name: str, start: int, stop: int) -> None:
        entry = self.entries[name]
        if not 0 <= start <= stop <= entry.size:
            raise InvalidArgumentError(
                f"tensor {name} in {self.path} has {entry.size} values, not {start}:{stop}"
            )
        self.file.seek(entry.offset + start * entry.dtype.itemsize)
        self._work.add((stop - start) * entry.dtype.itemsize)


@contextmanager
def create_tensor_file(
    path: Location,
    shapes: Shapes,
    metadata: Mapping[str, str] | None = None,
    work: Work | None = None,
) -> Iterator[TensorFile]:
    """Tensors may be written in any order. The file appears when the block ends without error."""
    # transformers refuses a file whose metadata names no format.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    # The widest types come first, which keeps every tensor aligned.
    for name, (dtype, shape) in sorted(shapes.items(), key=lambda item: -item[1][0].itemsize):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _TYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    opening = _LENGTH.pack(len(text)) + text
    with replace_durably(path, work) as file:
        file.write(opening)
        file.truncate(len(opening) + end)
        yield TensorFile(path, file, Header(opening, len(opening) + end), work)


@contextmanager
def open_tensor_file(path: Location, work: Work | None = None) -> Iterator[TensorFile]:
    with open_to_read(path, work) as file:
        yield TensorFile(path, file, header_of(path, file), work)


def header_of(path: Location, file: IO[bytes]) -> Header:
    """`file` is at its start."""
    size = os.fstat(file.fileno()).st_size
    with _naming_errors(path):
        start = file.read(_LENGTH.size)
        return Header(start + file.read(_header_length(start, size)), size)


def read_header(path: Location, size: int) -> Header:
    """Without the rest of the file, whose `size` is known."""
    with _naming_errors(path):
        length = _header_length(read_start(path, _LENGTH.size), size)
        return Header(read_start(path, _LENGTH.size + length), size)


def _header_length(start: bytes, file_size: int) -> int:
    (length,) = _LENGTH.unpack(start)
    if length > min(_MAX_HEADER_BYTES, file_size):
        if start.startswith(_TORCH_SAVE_MAGIC):
            raise ValueError(f"it seems to come from torch.save, so {NO_PICKLES}")
        raise ValueError(f"its header claims {length} bytes")
    return int(length)


@contextmanager
def _naming_errors(path: Location) -> Iterator[None]:
    try:
        yield
    except (struct.error, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not a usable safetensors file: {error}") from None


def _entries(header: dict[str, Any], base: int, file_size: int) -> dict[str, Entry]:
    entries = {}
    for name, fields in header.items():
        if name == "__metadata__":
            continue
        shape, (start, end) = tuple(fields["shape"]), fields["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            raise ValueError(f"tensor {name} has a malformed shape or offset")
        if fields["dtype"] not in _TYPES:
            raise ValueError(f"tensor {name} has the unsupported type {fields['dtype']}")
        entry = entries[name] = Entry(_TYPES[fields["dtype"]], shape, base + start)
        if end - start != entry.bytes or base + end > file_size:
            raise ValueError(f"tensor {name} does not fit the file, which may be truncated")
    return entries
