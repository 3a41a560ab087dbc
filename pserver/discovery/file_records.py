"""Records as numbered files in a folder that the job's daemons share.

shard-I/NUMBER   each version of a shard's record
layout/NUMBER    each version of the job's layout, from its first resize on
leases/ID        a number that the copy raises, for as long as it lives
"""

import os
import time
from pathlib import Path

from pserver.discovery.layouts import JobLayout, Layouts
from pserver.discovery.records import Copy, Record, Records
from pserver.discovery.versioned_files import reaching, read_latest, write_after

_MARGIN = 1.25  # on a lease, for clocks that run at different speeds


class FileLayouts(Layouts):
    """`shards` stands until the first resize."""

    def __init__(self, folder: Path, shards: int) -> None:
        super().__init__()
        self._folder, self._first = folder / "layout", JobLayout(shards)

    def _fetch(self) -> JobLayout:
        stored = read_latest(self._folder)
        return JobLayout.from_json(*stored, self._folder) if stored else self.latest or self._first

    def _write(self, layout: JobLayout) -> None:
        write_after(self._folder, layout.version, layout.to_json())


class FileRecords(Records):
    def __init__(self, folder: Path, shards: int, lease: float) -> None:
        super().__init__()
        self._folder, self._lease, self._layouts = folder, lease, FileLayouts(folder, shards)
        self._renewals = 0
        self._seen: dict[str, tuple[bytes, float]] = {}  # by copy: its number, and since when
        (folder / "leases").mkdir(parents=True, exist_ok=True)

    def _fetch(self, indices: list[int]) -> dict[int, Record]:
        records = {}
        for index in indices:
            if stored := read_latest(folder := self._folder / f"shard-{index}"):
                records[index] = Record.from_json(*stored, folder)
        return records

    def swap(self, index: int, record: Record) -> None:
        write_after(self._folder / f"shard-{index}", record.version, record.to_json())

    def renew(self, copy: Copy) -> bool:
        self._renewals += 1
        with reaching(self._folder):  # written in place, so that it works on a full disk
            descriptor = os.open(self._lease_of(copy), os.O_WRONLY | os.O_CREAT, 0o666)
            with open(descriptor, "wb") as file:
                file.write(b"%20d" % self._renewals)
        return True

    def release(self, copy: Copy) -> None:
        with reaching(self._folder):
            self._lease_of(copy).unlink(missing_ok=True)

    def has_lease(self, copy: Copy) -> bool:
        asked = time.monotonic()
        with reaching(self._folder):
            try:
                number = self._lease_of(copy).read_bytes()
            except FileNotFoundError:
                return False
        if copy.id not in self._seen or self._seen[copy.id][0] != number:
            self._seen[copy.id] = number, time.monotonic()
        return asked < self._seen[copy.id][1] + _MARGIN * self._lease

    def _lease_of(self, copy: Copy) -> Path:
        return self._folder / "leases" / copy.id

    def layout(self) -> JobLayout:
        return self._layouts.read()
