"""Which daemons use a checkpoint folder, and which ended there without saving.

Each daemon locks a file of its own, its marker, and removes it once it has saved and stopped.
So a locked marker is a live daemon's, and any other shows that changes may have been lost.
Markers hold no data, so that a daemon can restart on a full disk. A length of 1 says that rows were
set before the job's first checkpoint. A store has no locks, so there all other daemons look ended.
"""

import fcntl
import os
import platform
import re
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from pserver.checkpoints.files import storage_errors
from pserver.shard.shard import Shard
from pserver_proto.errors import StateError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.files.locations import Location, list_files, size_of, sync_folder, write_small

_FOLDER = ".daemons"
_NAME = re.compile(r"(?P<index>\d+),(?P<shards>\d+),(?P<label>\w+),(?P<boot>[^,]+),(?P<process>.*)")
_EXIT_SECONDS = 2.0  # for a daemon that is ending to release its marker
_POLL_SECONDS = 0.05


class Marker:
    """This daemon's. `cleanup` unlocks it."""

    def __init__(self, root: Location, shard: Shard, cleanup: ExitStack) -> None:
        self._root, self._place, self._boot_id = root, shard.place, shard.boot_id
        self._label = f"{zlib.crc32(os.fsencode(shard.cluster)):08x}"
        process = f"{os.getpid()}@{platform.node()}"
        name = ",".join(map(str, [*shard.place, self._label, shard.boot_id, process]))
        self._path = root / _FOLDER / name
        self._was_resized, self.has_early_rows = bool(shard.layout), False
        if not isinstance(self._path, Path):
            write_small(self._path, b"")
            return
        self._path.parent.mkdir(exist_ok=True)
        file = cleanup.enter_context(self._path.open("x"))
        with suppress(OSError):  # some file systems have no locks either
            fcntl.flock(file, fcntl.LOCK_EX)
        sync_folder(self._path.parent)

    def require_no_conflict(self) -> None:
        end = time.monotonic() + _EXIT_SECONDS
        for path, other in self._others().items():
            while (conflict := self._conflict(other)) and _is_locked(path):
                if time.monotonic() > end:
                    raise StateError(
                        f"cannot use {self._root} for checkpoints: "
                        f"process {other['process']} uses it {conflict}"
                    )
                time.sleep(_POLL_SECONDS)

    def _conflict(self, other: re.Match[str]) -> str | None:
        index, shards = self._place
        if other["label"] != self._label:
            return "for another job; give each job a folder of its own"
        if int(other["shards"]) != shards and not self._was_resized:
            return f"with --shards {other['shards']}, not {shards}"
        # With etcd or backups, a daemon may replace a frozen one, which revisions then shut out.
        if int(other["index"]) == index and not all(
            map(revision_of, (self._boot_id, other["boot"]))
        ):
            return (
                f"as shard {index}; check --index and --backups, and give each job its own folder"
            )
        return None

    def predecessors(self, *, of_any_size: bool) -> list[Location]:
        """The markers of daemons that held this shard's values, and did not end by saving: at this
        index, and perhaps in a job of another size."""
        index, shards = self._place
        return [
            path
            for path, other in self._others().items()
            if int(other["index"]) == index or (of_any_size and int(other["shards"]) != shards)
        ]

    def _others(self) -> dict[Location, re.Match[str]]:
        folder = self._path.parent
        names = sorted(list_files(folder).keys() - {self._path.name})
        return {folder / name: match for name in names if (match := _NAME.fullmatch(name))}

    def note_early_rows(self) -> None:
        with storage_errors(f"cannot write in {self._root}"):
            if isinstance(self._path, Path):  # in place, since it has the lock
                with self._path.open("r+") as file:
                    file.truncate(1)
                    os.fsync(file.fileno())
            else:
                write_small(self._path, b"\0")
        self.has_early_rows = True

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def had_early_rows(marker: Location) -> bool:
    with suppress(FileNotFoundError):  # another shard has taken it over
        return size_of(marker) > 0
    return False


def _is_locked(path: Location) -> bool:
    if not isinstance(path, Path):
        return False
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
