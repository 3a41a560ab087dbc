"""The account of what a shard stores, and the return of what it no longer needs."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pserver_proto.errors import ExhaustedError


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()

    def claim(self, size: int, what: str) -> None:
        """Call it before allocating. A negative size gives memory back."""
        with self._lock:
            if size > 0 and self.limit is not None and self.used + size > self.limit:
                raise ExhaustedError(
                    f"{what} needs {size} bytes, but this shard uses {self.used} of its "
                    f"{self.limit}; add shards or raise --max-memory"
                )
            self.used += size


def default_limit(*, snapshots: bool) -> int:
    """A share of the machine's or the container's memory. A snapshot copies all that is stored."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min([machine, *cgroup_limits(Path("/"))]) * (0.4 if snapshots else 0.75))


def cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's control groups and their ancestors, version 1 or 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such group in this mount, or "max"
                yield int((root / "sys/fs/cgroup" / mount / folder / name).read_text())


class Sweeper:
    """An ended gRPC stream leaves frames in reference cycles, and glibc keeps what threads free."""

    def __init__(self) -> None:
        self._not_before = 0.0

    def sweep(self) -> None:
        """Give that memory back. It stops all threads, so it keeps to a twentieth of the time."""
        if (started := time.monotonic()) < self._not_before:
            return
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(ctypes.c_size_t(0))
        self._not_before = started + 20 * (time.monotonic() - started)
