"""safetensors files, read and written piece by piece so that memory stays bounded.

The safetensors library needs every tensor in memory to write a file, and does not fsync.
"""

import json
import math
import os
import secrets
import stat
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.model.tensors import BFLOAT16, BYTE, DTYPES, Array, DType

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


class TensorFile:
    """An open file whose tensors are addressed as flat arrays."""

    def __init__(self, file: BinaryIO, header: Any, base: int, file_size: int) -> None:
        """The header's offsets count from `base`."""
        self._file = file
        self.entries = _entries(header, base, file_size)
        noted = dict(header).get("__metadata__")
        pairs = noted.items() if isinstance(noted, dict) else ()
        self.metadata = {key: value for key, value in pairs if isinstance(value, str)}

    @property
    def shapes(self) -> Shapes:
        return {name: (entry.dtype, entry.shape) for name, entry in self.entries.items()}

    def read(self, name: str, start: int, stop: int) -> Array:
        values = np.empty(stop - start, self.entries[name].dtype)
        self._seek(name, start, stop)
        if self._file.readinto(values.view(BYTE).data) != values.nbytes:  # type: ignore[attr-defined]
            raise InvalidArgumentError(f"{self._file.name} ends within tensor {name}")
        return values

    def write(self, name: str, start: int, values: Array) -> None:
        flat = np.ascontiguousarray(values, self.entries[name].dtype).reshape(-1)
        self._seek(name, start, start + flat.size)
        self._file.write(flat.view(BYTE).data)

    def _seek(self, name: str, start: int, stop: int) -> None:
        entry = self.entries[name]
        if not 0 <= start <= stop <= entry.size:
            raise InvalidArgumentError(
                f"tensor {name} in {self._file.name} has {entry.size} values, not {start}:{stop}"
            )
        self._file.seek(entry.offset + start * entry.dtype.itemsize)


@contextmanager
def replace_durably(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole and fsynced, or not at all. It keeps the
    mode of a file that it replaces and, where that is permitted, the group and the owner."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            _copy_access(path, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def _copy_access(source: Path, descriptor: int) -> None:
    try:
        old = source.stat()
    except FileNotFoundError:
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def create_tensor_file(
    path: Path, shapes: Shapes, metadata: Mapping[str, str] | None = None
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
    base = _LENGTH.size + len(text)
    with replace_durably(path) as file:
        file.write(_LENGTH.pack(len(text)) + text)
        file.truncate(base + end)
        yield TensorFile(file, json.loads(text), base, base + end)


@contextmanager
def open_tensor_file(path: Path) -> Iterator[TensorFile]:
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        try:
            (length,) = _LENGTH.unpack(start := file.read(_LENGTH.size))
            if length > min(_MAX_HEADER_BYTES, file_size):
                if start.startswith(_TORCH_SAVE_MAGIC):
                    raise ValueError(f"it seems to come from torch.save, so {NO_PICKLES}")
                raise ValueError(f"its header claims {length} bytes")
            opened = TensorFile(
                file, json.loads(file.read(length)), _LENGTH.size + length, file_size
            )
        except (struct.error, ValueError, LookupError, TypeError, RecursionError) as error:
            raise InvalidArgumentError(
                f"{path} is not a usable safetensors file: {error}"
            ) from None
        yield opened


def _entries(header: Any, base: int, file_size: int) -> dict[str, Entry]:
    entries = {}
    for name, fields in dict(header).items():
        if name == "__metadata__":
            continue
        shape, (start, end) = tuple(fields["shape"]), fields["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, start, end)):
            raise ValueError(f"tensor {name} has a malformed shape or offset")
        if fields["dtype"] not in _TYPES:
            raise ValueError(f"tensor {name} has the unsupported type {fields['dtype']}")
        entry = entries[name] = Entry(_TYPES[fields["dtype"]], shape, base + start)
        if end - start != entry.size * entry.dtype.itemsize or base + end > file_size:
            raise ValueError(f"tensor {name} does not fit the file, which may be truncated")
    return entries
