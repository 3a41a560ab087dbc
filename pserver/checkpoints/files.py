"""A checkpoint's data files. Each is hashed as it is written or read, so it is read only once."""

import errno
import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pserver.checkpoints.manifest import MANIFEST, DamagedError, FileRecord, Manifest
from pserver_proto.errors import ExhaustedError, InvalidArgumentError, PServerError
from pserver_proto.files.locations import Location, is_lasting, list_files, open_to_read
from pserver_proto.files.stores import Listed
from pserver_proto.files.tensor_files import Shapes, TensorFile, create_tensor_file, header_of
from pserver_proto.model.tensors import BYTE, Array
from pserver_proto.progress import Work

_PIECE_VALUES = 1 << 19
_CHAIN_GROWTH = 1.5  # the most that a chain's bytes may be, over those of a whole file
_SMALL_BYTES = 64 << 10  # a file so small is written whole, so that damage to another spares it


@contextmanager
def storage_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise (ExhaustedError if full else PServerError)(f"{what}: {error}") from None


def bytes_of(shapes: Shapes) -> int:
    return sum(dtype.itemsize * math.prod(shape) for dtype, shape in shapes.values())


def may_extend(chain: Iterable[FileRecord], increment: int, whole: int) -> bool:
    """Whether to add an increment of so many bytes to a chain, or else to write a whole file."""
    return _SMALL_BYTES < whole >= (sum(r.bytes for r in chain) + increment) / _CHAIN_GROWTH


class DataFile:
    """Each tensor is written or read from its start to its end. Tensors may take turns."""

    def __init__(self, file: TensorFile) -> None:
        self.entries, self.metadata, self._file = file.entries, file.metadata, file
        self._passed = dict.fromkeys(file.entries, 0)
        self._hashes: dict[str, xxhash.xxh3_128] = {}
        self._digests: dict[str, bytes] = {}

    def require(self, shapes: Shapes) -> None:
        """It must hold these tensors."""
        if any(self.entries.get(name, ())[:2] != kind for name, kind in shapes.items()):
            raise DamagedError(f"{self._file.path} lacks tensors that the manifest lists")

    def append(self, name: str, values: Array) -> None:
        flat = np.ascontiguousarray(values, self.entries[name].dtype).reshape(-1)
        self._file.write(name, self._passed[name], flat)
        self._hash(name, flat)

    def take(self, name: str, count: int | None = None) -> Array:
        """The next `count` along its first axis, or else the whole tensor."""
        length, *item = self.entries[name].shape
        shape = length if count is None else count, *item
        return self._take_flat(name, math.prod(shape)).reshape(shape)

    def _take_flat(self, name: str, size: int) -> Array:
        flat = self._file.read(name, self._passed[name], self._passed[name] + size)
        self._hash(name, flat)
        return flat

    def _hash(self, name: str, flat: Array) -> None:
        if len(flat):
            hashed = self._hashes.pop(name, None) or xxhash.xxh3_128()
            hashed.update(flat.view(BYTE).data)
            self._passed[name] += len(flat)
            if self._passed[name] < self.entries[name].size:
                self._hashes[name] = hashed
            else:
                self._digests[name] = hashed.digest()

    def xxh3(self) -> str:
        """As docs/checkpoint-format.md defines it. It reads what has not passed yet."""
        hashed = xxhash.xxh3_128(self._file.header.start)
        for name, entry in self.entries.items():
            while rest := entry.size - self._passed[name]:
                self._take_flat(name, min(rest, _PIECE_VALUES))
            hashed.update(self._digests.get(name, b""))
        return hashed.hexdigest()


def _sha256(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


class Writer:
    """Makes one shard's files for one checkpoint."""

    def __init__(self, folder: Location, ending: str, format: int, work: Work) -> None:
        self._folder, self._ending, self._format, self._work = folder, ending, format, work
        self.records: dict[str, FileRecord] = {}  # by kind

    @contextmanager
    def create(self, kind: str, shapes: Shapes, **metadata: str) -> Iterator[DataFile]:
        path = self._folder / f"{kind}-{self._ending}.safetensors"
        with create_tensor_file(path, shapes, metadata, self._work) as file:
            yield (data := DataFile(file))
            digest = {"xxh3": data.xxh3()} if self._format > 1 else {"sha256": _sha256(file.file)}
        self.records[kind] = FileRecord(path.name, file.header.file_size, **digest)


class Checkpoint(NamedTuple):
    folder: Location
    manifest: Manifest

    @classmethod
    def read(cls, folder: Location) -> "Checkpoint":
        return cls(folder, Manifest.read(folder))

    def _folder_of(self, record: FileRecord) -> Location:
        return self.folder.parent / record.folder if record.folder else self.folder

    def path(self, record: FileRecord) -> Location:
        return self._folder_of(record) / record.name

    def require_files(self, records: list[FileRecord] | None = None) -> dict[str, Listed]:
        """These files, or else all, must have their sizes. Returns them and the manifest."""
        records = self.manifest.files() if records is None else records
        folders = {each: list_files(each) for each in {self.folder, *map(self._folder_of, records)}}
        found = {name: file for name, file in folders[self.folder].items() if name == MANIFEST}
        for record in records:
            if not (file := folders[self._folder_of(record)].get(record.name)):
                why = f", and {self.folder.name} builds on it" if record.folder else ""
                path = self.path(record)
                raise DamagedError(f"{path} cannot be read: there is no such file{why}")
            self._require_size(record, file.size)
            found[record.name] = file
        return found

    def _require_size(self, record: FileRecord, size: int) -> None:
        if size != record.bytes:
            raise DamagedError(f"{self.path(record)} has {size} bytes instead of {record.bytes}")

    @contextmanager
    def open(self, record: FileRecord, work: Work | None = None) -> Iterator[DataFile]:
        """What the block has read is sound only if the block ends without a DamagedError."""
        path = self.path(record)
        mismatch = DamagedError(f"{path} does not match its checksum", record.name)
        try:
            with open_to_read(path, work) as raw:
                self._require_size(record, os.fstat(raw.fileno()).st_size)
                try:
                    file = DataFile(TensorFile(path, raw, header_of(path, raw), work))
                except InvalidArgumentError:
                    raise mismatch from None
                if record.sha256 and _sha256(raw) != record.sha256:
                    raise mismatch
                try:
                    yield file
                except Exception as error:  # damage may be its cause
                    if not record.sha256 and file.xxh3() != record.xxh3:
                        raise mismatch from error
                    raise
                if not record.sha256 and file.xxh3() != record.xxh3:
                    raise mismatch
        except OSError as error:
            if not is_lasting(error) or error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM):
                raise
            raise DamagedError(f"{path} cannot be read: {error.strerror}", record.name) from None

    def verify(self, records: Iterable[FileRecord] | None = None, work: Work | None = None) -> None:
        """These files, or else all."""
        for record in self.manifest.files() if records is None else records:
            with self.open(record, work):
                pass
