"""How much memory a shard may use for its values, and how much it does use."""

import os
import threading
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
