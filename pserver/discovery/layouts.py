"""The record of how many shards a job has, whose compare-and-swap commits a resize."""

import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple, Self

from pserver_proto.errors import StateError, UnavailableError
from pserver_proto.model.placement import Place


class JobLayout(NamedTuple):
    shards: int
    number: int = 0  # of resizes so far
    committed: str = ""  # the id of the latest
    peers: tuple[tuple[str, str], ...] = ()  # each shard's address and boot id at that commit
    pending: str = ""  # the id of a resize that is under way
    target: int = 0  # its number of shards
    version: int = 0  # the store's, for compare-and-swap

    @property
    def places(self) -> list[Place]:
        """The present shards, and then any new ones of a pending resize."""
        joining = [Place(index, self.target) for index in range(self.shards, self.target)]
        return [Place(index, self.shards) for index in range(self.shards)] + joining

    def is_joining(self, index: int) -> bool:
        return index >= self.shards

    def begun(self, resize: str, target: int) -> Self:
        return self._replace(pending=resize, target=target)

    def aborted(self) -> Self:
        return self._replace(pending="", target=0)

    def resized(self, peers: Iterable[tuple[str, str]]) -> Self:
        own = type(self)(self.target, self.number + 1, self.pending, tuple(peers))
        return own._replace(version=self.version)

    def to_json(self) -> str:
        return json.dumps({k: v for k, v in self._asdict().items() if k != "version"})

    @classmethod
    def from_json(cls, text: str, version: int, where: object) -> Self:
        try:
            fields = json.loads(text)
            counts = {name: int(fields[name]) for name in ("shards", "number", "target")}
            ids = {name: str(fields[name]) for name in ("committed", "pending")}
            peers = tuple((str(address), str(boot)) for address, boot in fields["peers"])
        except (ValueError, LookupError, TypeError):
            raise StateError(f"{where} is damaged; stop the job's daemons, and remove it") from None
        return cls(**counts, **ids, peers=peers, version=version)  # type: ignore[arg-type]


class Layouts(ABC):
    """One daemon's access to the record, from any thread. Methods raise UnavailableError if the
    store is away."""

    def __init__(self) -> None:
        self.latest: JobLayout | None = None  # as last read
        self._lock = threading.RLock()

    def read(self) -> JobLayout:
        with self._lock:
            if (layout := self._fetch()) is None:
                raise UnavailableError("the job's number of shards is not known yet")
            self.latest = layout
            return layout

    def swap(self, layout: JobLayout) -> JobLayout:
        """Write it if the store is still at its `version`, and return the one in force."""
        with self._lock:
            self._write(layout)
            return self.read()

    def abort(self, resize: str) -> JobLayout:
        """End that resize, unless it is over. Returns the layout in force."""
        layout = self.read()
        while resize and layout.pending == resize:
            layout = self.swap(layout.aborted())
        return layout

    @abstractmethod
    def _fetch(self) -> JobLayout | None: ...

    @abstractmethod
    def _write(self, layout: JobLayout) -> None: ...
