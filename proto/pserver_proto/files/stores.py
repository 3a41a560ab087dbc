"""Paths in an object store, through fsspec. Methods that pathlib also has behave as there."""

import fnmatch
import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, Self

from pserver_proto.errors import InvalidArgumentError
from pserver_proto.progress import Work

_CALL_SECONDS = 30.0  # with the library's retries
_SLOWEST_RATE = 1 << 19  # in bytes a second; a transfer gets so much more time
_PART_BYTES, _MOST_PARTS = 8 << 20, 9000


class StoreError(OSError):
    """A store has failed or refused. That says nothing about what it holds."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class Listed(NamedTuple):
    size: int
    version: str  # differs once the file has been written again


@dataclass(frozen=True)
class StorePath:
    """A store has no folders: a path is one while any file lies under it. Methods raise
    FileNotFoundError or StoreError."""

    url: str
    _key: str = field(compare=False)
    _system: Any = field(compare=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        """It makes no request."""
        import fsspec

        scheme = url.partition(":")[0]
        if re.search("://[^/@]*:[^/@]*@", url):
            raise InvalidArgumentError(
                f"this {scheme}:// URL has a password, which logs and command lines would show; "
                "give it in the store's own variables or files, or in fsspec's configuration"
            )
        try:
            system, key = fsspec.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            advice = "pip install 'pserver[s3]'" if scheme.startswith("s3") else error
            raise InvalidArgumentError(f"{url} needs another package: {advice}") from None
        except Exception as error:
            raise InvalidArgumentError(f"the URL {url} cannot be used: {error}") from None
        if not key.strip("/"):
            raise InvalidArgumentError(f"the URL {url} names no bucket")
        return cls(url.rstrip("/"), key.rstrip("/"), system)

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> Self:
        return (
            type(self)(f"{self.url}/{name}", f"{self._key}/{name}", self._system) if name else self
        )

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.url)[1]

    @property
    def parent(self) -> Self:
        return type(self)(posixpath.dirname(self.url), posixpath.dirname(self._key), self._system)

    def _call(self, method: str, *arguments: Any, size: int = 0, **named: Any) -> Any:
        seconds = _CALL_SECONDS + size / _SLOWEST_RATE
        if self._system.async_impl and hasattr(self._system, f"_{method}"):  # its coroutine
            named["timeout"] = seconds
        try:
            return getattr(self._system, method)(*arguments, **named)
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such file or bucket", self.url) from None
        except Exception as error:  # each store's library has errors of its own
            cause = str(error) or f"it took more than {seconds:.0f} s"
            if isinstance(error, PermissionError) or "credentials" in cause:
                cause += " (credentials come from the store's own settings, such as AWS_* for S3)"
            raise StoreError(5, f"the store has failed: {cause}", self.url) from error

    def files(self) -> dict[str, Listed]:
        """All under this path at any depth, by the rest of their paths."""
        from fsspec.utils import tokenize

        start, found = f"{self._key}/", self._call("find", self._key, detail=True)
        return {
            key.removeprefix(start): Listed(info["size"], tokenize(info))
            for key, info in found.items()
            if key.startswith(start) and info["type"] == "file" and not key.endswith("/")
        }

    def glob(self, pattern: str) -> list[Self]:
        names = {path.partition("/")[0] for path in self.files()}
        return [self / name for name in fnmatch.filter(names, pattern)]

    def _kind(self) -> str | None:
        try:
            return str(self._call("info", self._key)["type"])
        except FileNotFoundError:
            return None

    def require_bucket(self) -> None:
        """Some servers make one at the first write, where a typing mistake would not show."""
        if "s3" in self._system.protocol:
            with suppress(StoreError):  # the credentials may reach only a prefix
                self._call("info", self._key.partition("/")[0])

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def size(self) -> int:
        return int(self._call("info", self._key)["size"])

    def modified(self) -> float:
        return float(self._call("modified", self._key).timestamp())

    def read_bytes(self) -> bytes:
        return bytes(self._call("cat_file", self._key))

    def read_start(self, size: int) -> bytes:
        return bytes(self._call("cat_file", self._key, start=0, end=size))

    def write_bytes(self, data: bytes) -> None:
        self._make_parent()
        self._call("pipe_file", self._key, data)

    def create(self, data: bytes) -> bool:
        """Write a file unless it exists. Returns whether it has these bytes, which must be some."""
        self._make_parent()
        try:
            self._call("pipe_file", self._key, data, mode="create")
        except StoreError as error:  # a lost race has no error of its own, nor has a lost reply
            try:
                return self.read_bytes() == data
            except FileNotFoundError:
                raise error from None
        return True

    def unlink(self, *, missing_ok: bool = False) -> None:
        try:
            self._call("rm_file", self._key)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def upload(self, file: IO[bytes], work: Work) -> None:
        self._make_parent()
        source = _path_of(file)
        self._transfer("put_file", source, self._key, os.fstat(file.fileno()).st_size, work)

    def download(self, file: IO[bytes], work: Work) -> None:
        self._transfer("get_file", self._key, _path_of(file), self.size(), work)

    def _transfer(self, method: str, source: str, target: str, size: int, work: Work) -> None:
        from fsspec.callbacks import Callback

        counter = Callback()
        counter.relative_update, options = work.add, {}
        if "s3" in self._system.protocol:  # by default, s3fs holds 500 MiB of a file in memory
            options = {"chunksize": max(_PART_BYTES, size // _MOST_PARTS), "max_concurrency": 3}
        self._call(method, source, target, size=size, callback=counter, **options)

    def _make_parent(self) -> None:
        """For the few systems that do have folders, such as SFTP. On S3 it would make a bucket."""
        if not self._system.async_impl:
            self._call("makedirs", self.parent._key, exist_ok=True)


def _path_of(file: IO[bytes]) -> str:
    """fsspec takes only a name, and a file that has one would outlast a killed process."""
    file.flush()
    file.seek(0)
    return f"/dev/fd/{file.fileno()}"
