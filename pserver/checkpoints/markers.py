"""Which daemons use a checkpoint folder, and which ended there without saving.

Each daemon locks a file of its own, its marker, and removes it once it has saved and stopped.
So a locked marker is a live daemon's, and any other shows that changes may have been lost.
Markers hold no data, so that a daemon can restart on a full disk. A length of 1 says that rows were
set before the job's first checkpoint.
"""

import fcntl
import os
import platform
import re
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from pserver.checkpoints.participant import disk_errors
from pserver.shard.shard import Shard
from pserver_proto.errors import StateError
from pserver_proto.etcd.revisions import revision_of
from pserver_proto.files.tensor_files import sync_folder

_FOLDER = ".daemons"
_NAME = re.compile(r"(?P<index>\d+),(?P<shards>\d+),(?P<label>\w+),(?P<boot>[^,]+),(?P<process>.*)")
_EXIT_SECONDS = 2.0  # for a daemon that is ending to release its marker
_POLL_SECONDS = 0.05


class Marker:
    """This daemon's. `cleanup` unlocks it."""

    def __init__(self, root: Path, shard: Shard, cleanup: ExitStack) -> None:
        self._root, self._place, self._boot_id = root, shard.place, shard.boot_id
        self._label = f"{zlib.crc32(os.fsencode(shard.cluster)):08x}"
        process = f"{os.getpid()}@{platform.node()}"
        name = ",".join(map(str, [*shard.place, self._label, shard.boot_id, process]))
        self._path = root / _FOLDER / name
        self._path.parent.mkdir(exist_ok=True)
        self.has_early_rows = False
        file = self._file = cleanup.enter_context(self._path.open("x"))
        with suppress(OSError):  # where there are no locks, all other daemons look ended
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
        if int(other["shards"]) != shards:
            return f"with --shards {other['shards']}, not {shards}"
        # With etcd or backups, a daemon may replace a frozen one, which revisions then shut out.
        if int(other["index"]) == index and not all(
            map(revision_of, (self._boot_id, other["boot"]))
        ):
            return (
                f"as shard {index}; check --index and --backups, and give each job its own folder"
            )
        return None

    def predecessors(self) -> list[Path]:
        """The markers of daemons that held this shard's values, and did not end by saving."""
        index, shards = self._place
        return [
            path
            for path, other in self._others().items()
            if int(other["index"]) == index or int(other["shards"]) != shards
        ]

    def _others(self) -> dict[Path, re.Match[str]]:
        paths = sorted(set(self._path.parent.iterdir()) - {self._path})
        return {path: match for path in paths if (match := _NAME.fullmatch(path.name))}

    def note_early_rows(self) -> None:
        with disk_errors(f"cannot write in {self._root}"):
            os.ftruncate(self._file.fileno(), 1)
            os.fsync(self._file.fileno())
        self.has_early_rows = True

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def had_early_rows(marker: Path) -> bool:
    with suppress(FileNotFoundError):  # another shard has taken it over
        return marker.stat().st_size > 0
    return False


def _is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
