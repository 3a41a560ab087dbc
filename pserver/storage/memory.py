"""How much memory a shard may use for its values, and how much it does use."""

import threading

from pserver_proto.errors import ExhaustedError
from pserver_proto.machine.resources import usable_memory


class Budget:
    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = 0
        self._lock = threading.Lock()

    def claim(self, size: int, what: str, other_remedy: str = "") -> None:
        """Call it before allocating. A negative size gives memory back."""
        with self._lock:
            if size > 0 and self.limit is not None and self.used + size > self.limit:
                raise ExhaustedError(
                    f"{what} needs {size} bytes, but this shard uses {self.used} of its "
                    f"{self.limit}; add shards or raise --max-memory{other_remedy}"
                )
            self.used += size

    def count(self, size: int) -> None:
        """`claim`, for memory that cannot be refused."""
        with self._lock:
            self.used += size


def default_limit(*, snapshots: bool) -> int:
    """A share of the machine's or the container's memory. A snapshot copies all that is stored."""
    return int(usable_memory() * (0.4 if snapshots else 0.75))
