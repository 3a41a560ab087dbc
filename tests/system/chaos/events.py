"""What happened, in one order for all processes."""

import json
import time
from types import SimpleNamespace


class Events:
    """A file of JSON lines. Each is one append, so a killed process leaves no part of one."""

    def __init__(self, path):
        self._path, self._events, self._offset = path, [], 0
        path.touch()

    def __reduce__(self):
        return Events, (self._path,)

    def add(self, what, **fields):
        line = json.dumps({"what": what, "time": time.monotonic(), **fields}) + "\n"
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode())

    def read(self):
        """All so far. An event's `at` is its position."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._events.append(SimpleNamespace(at=len(self._events), **json.loads(line)))
        return self._events

    def clients(self, what):
        return {event.client for event in self.read() if event.what == what}
