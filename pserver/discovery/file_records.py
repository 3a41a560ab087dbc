"""Records as numbered files in a folder that the job's daemons share.

shard-I/NUMBER   each version of the record. link() publishes it, and fails if another has that
                 number, so none may be removed while the job runs
leases/ID        a number that the copy raises, for as long as it lives
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pserver.discovery.records import Copy, Record, Records
from pserver_proto.errors import UnavailableError
from pserver_proto.files.locations import sync_folder

_MARGIN = 1.25  # on a lease, for clocks that run at different speeds


class FileRecords(Records):
    def __init__(self, folder: Path, shards: int, lease: float) -> None:
        super().__init__()
        self._folder, self._shards, self._lease = folder, shards, lease
        self._renewals = 0
        self._seen: dict[str, tuple[bytes, float]] = {}  # by copy: its number, and since when
        (folder / "leases").mkdir(parents=True, exist_ok=True)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(
                f"the records in {self._folder} are out of reach: {error}"
            ) from None

    def _fetch(self, indices: list[int]) -> dict[int, Record]:
        records = {}
        with self._reaching():
            for index in indices:
                if version := self._latest(index):
                    path = self._folder / f"shard-{index}" / str(version)
                    records[index] = Record.from_json(path.read_text(), version, path.parent)
        return records

    def _latest(self, index: int) -> int:
        names = []
        with suppress(FileNotFoundError):
            names = os.listdir(self._folder / f"shard-{index}")
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def swap(self, index: int, record: Record) -> None:
        folder = self._folder / f"shard-{index}"
        draft = folder / f".{record.primary.id}"
        with self._reaching():
            folder.mkdir(exist_ok=True)
            try:
                with draft.open("x") as file:
                    file.write(record.to_json())
                    file.flush()
                    os.fsync(file.fileno())
                with suppress(FileExistsError):
                    os.link(draft, folder / str(record.version + 1))
            finally:
                draft.unlink(missing_ok=True)
            sync_folder(folder)

    def renew(self, copy: Copy) -> bool:
        self._renewals += 1
        with self._reaching():  # written in place, so that it works on a full disk
            descriptor = os.open(self._lease_of(copy), os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(b"%20d" % self._renewals)
        return True

    def release(self, copy: Copy) -> None:
        with self._reaching():
            self._lease_of(copy).unlink(missing_ok=True)

    def has_lease(self, copy: Copy) -> bool:
        asked = time.monotonic()
        with self._reaching():
            try:
                number = self._lease_of(copy).read_bytes()
            except FileNotFoundError:
                return False
        if copy.id not in self._seen or self._seen[copy.id][0] != number:
            self._seen[copy.id] = number, time.monotonic()
        return asked < self._seen[copy.id][1] + _MARGIN * self._lease

    def _lease_of(self, copy: Copy) -> Path:
        return self._folder / "leases" / copy.id

    def shards(self) -> int:
        return self._shards
