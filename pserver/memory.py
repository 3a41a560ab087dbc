"""The account of what a shard stores."""

import threading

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
