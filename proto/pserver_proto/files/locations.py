"""Files on a disk or in a store: naming one, and reading or replacing it whole."""

import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

from pserver_proto.files.stores import Listed, StoreError, StorePath
from pserver_proto.parsing import parse_path
from pserver_proto.progress import Work

Location: TypeAlias = Path | StorePath

_URL = re.compile(r"\s*(?P<scheme>[A-Za-z][\w+.:-]+)://(?P<rest>.*?)\s*")


def parse_location(value: Any) -> Location:
    """A local path, or the URL of any store that fsspec knows."""
    if isinstance(value, StorePath):
        return value
    if not (match := isinstance(value, str) and _URL.fullmatch(value)):
        return parse_path(value)
    scheme, rest = match["scheme"].lower(), match["rest"]
    return parse_path(rest) if scheme == "file" else StorePath.parse(f"{scheme}://{rest}")


def scratch_file(beside: Location) -> IO[bytes]:
    """It has no name. For a store, it lies in $TMPDIR."""
    return tempfile.TemporaryFile(dir=beside.parent if isinstance(beside, Path) else None)


@contextmanager
def open_to_read(path: Location, work: Work | None = None) -> Iterator[IO[bytes]]:
    """A store's file is downloaded first, since readers jump about in it."""
    if isinstance(path, Path):
        with path.open("rb") as file:
            yield file
        return
    with scratch_file(path) as copy:
        path.download(copy, work or Work())
        copy.seek(0)
        yield copy


def read_start(path: Location, size: int) -> bytes:
    if isinstance(path, StorePath):
        return path.read_start(size)
    with path.open("rb") as file:
        return file.read(size)


def modified(path: Location) -> float:
    return path.stat().st_mtime if isinstance(path, Path) else path.modified()


def size_of(path: Location) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.size()


def identity_of(path: Location) -> object:
    """The same for all hard links to a file."""
    if isinstance(path, Path):
        with suppress(OSError):
            return (found := path.stat()).st_dev, found.st_ino
    return path


def list_files(folder: Location) -> dict[str, Listed]:
    """By name. A folder that does not exist has none."""
    if isinstance(folder, StorePath):
        return folder.files()
    files = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found = entry.stat()
                files[entry.name] = Listed(found.st_size, str(found.st_mtime_ns))
    return files


def bytes_moved(place: Location, size: int) -> int:
    """What a Work counts for files of this size. A store's pass through a file on this machine."""
    return size if isinstance(place, Path) else 2 * size


def is_lasting(error: OSError) -> bool:
    """Whether reading the file again would fail too."""
    return not isinstance(error, StoreError)


@contextmanager
def replace_durably(path: Location, work: Work | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` whole and durably, or not at all. On a disk it keeps
    the mode of a file that it replaces and, where that is permitted, the group and the owner."""
    if isinstance(path, StorePath):
        with scratch_file(path) as copy:
            yield copy
            path.upload(copy, work or Work())
        return
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("x+b") as file:
            _copy_access(path, file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def write_small(path: Location, data: bytes, *, may_make_folder: bool = True) -> None:
    """Like `replace_durably`. An empty file needs no free space."""
    if isinstance(path, StorePath):
        path.write_bytes(data)
        return
    if may_make_folder and not path.parent.is_dir():
        path.parent.mkdir(exist_ok=True)
        sync_folder(path.parent.parent)
    with replace_durably(path) as file:
        file.write(data)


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
