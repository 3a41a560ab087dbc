"""All that a primary sends to its backups, in one order, and the wait for them before a reply."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pserver.backups import changes
from pserver.backups.entries import Command, Entry, command
from pserver.backups.feed import Feed
from pserver.logic.members import Image
from pserver.logic.round import Mean, Unit
from pserver.shard.journal import Change, Sequel
from pserver.shard.monitor import Monitor
from pserver.shard.shard import Shard
from pserver_proto.errors import UnavailableError

RESIZING = "no copy is made during a resize"
_OF_TABLES = ("tables", "table", "group", "load")  # kinds of targets
# Changes wait at so many bytes for a backup in sync, and for one that is not. The first is small so
# that entries are still in the processor's cache when they are sent.
_BACKLOG, _LOOSE_BACKLOG = 4 << 20, 64 << 20
_FIRST_CREDIT = 32 << 20
_CREDIT_SECONDS = 0.05


@dataclass(eq=False)
class Follower:
    """A backup as its primary sees it, from its first request until it is swapped out."""

    feed: Feed
    is_attached: bool = False  # it gets the changes to all that it has a copy of
    slabs: float = math.inf  # how many it has
    held: list[Entry] | None = None  # changes to tables, until it has the rows that they follow
    credit: float = _FIRST_CREDIT  # the bytes that may be held before changes slow down
    is_awaited: bool = False  # no reply leaves before it has applied what came before
    is_complete: bool = False  # it has every acknowledged change, so the record may list it
    means: dict[Unit, object] = field(default_factory=dict)  # the gradients of each that it keeps
    slow_count: int = 0  # of the entries, up to the latest that may take long to apply

    def lacks(self, target: Any) -> bool:
        return bool(target.kind == "slab" and target.number >= self.slabs)


class Stream:
    """`is_current` says whether the daemon may answer. Wake `monitor` when it becomes true.

    An image of the Job precedes each change that depends on it, and each update says which units
    of its round it settles. So any prefix of the stream is a state that trainers can go on from.
    """

    def __init__(self, shard: Shard, is_current: Callable[[], bool]) -> None:
        self.monitor = Monitor()
        self.followers: tuple[Follower, ...] = ()
        self._is_current = is_current
        self._is_closed = False
        self._images: dict[str, Image] = {}  # as last sent, less those of queues
        self._edits = -1
        self._imaging = threading.Lock()
        shard.journal.readers.append(self._read)
        shard.journal.prepare = self._prepare
        self._follow(shard)

    def _follow(self, shard: Shard) -> None:
        self._shard, shard.await_backups, shard.job.on_mean = shard, self._confirm, self._send_mean

    def add(self, follower: Follower) -> None:
        with self.monitor.lock:
            self.followers += (follower,)

    def remove(self, follower: Follower, reason: str) -> None:
        """Only if the record does not list it, and no write that is under way could."""
        follower.feed.end(reason)
        with self.monitor.lock:
            self.followers = tuple([other for other in self.followers if other is not follower])
            follower.is_awaited = False
            self.monitor.wake()

    def close(self) -> None:
        """No reply leaves any more."""
        self._is_closed = True
        self.monitor.close()
        for follower in self.followers:
            follower.feed.end("this daemon is no longer the primary")

    def attach(self, follower: Follower) -> None:
        """Send it the job as it stands, and every change from now on. No change may be running."""
        with self._imaging:
            self._send_images()
            images, queues = self._all_images()
            self._send_difference(images, queues)
            follower.feed.put(command("note_images", changed=images | queues, gone=[]).encode())
            follower.is_attached = True
        for owner, (round, units, failed) in self._shard.job.applied().items():
            follower.feed.put(
                command("nothing", applied=(owner, round, [*units], [*failed])).encode()
            )

    def _all_images(self) -> tuple[dict[str, Image], dict[str, Image]]:
        self._edits, images, queues = self._shard.job.images(None)
        assert images
        return images | {self._shard.kind: self._shard.image()}, queues

    def switch(self, make: Callable[[], Shard]) -> Shard:
        """Go on with the shard's successor in a resize. The backups make theirs meanwhile."""
        with self._imaging:
            self._send_images()
            for follower in self._attached():
                follower.feed.put(command("switch").encode())
                follower.slow_count, follower.means = follower.feed.count, {}
            self._follow(shard := make())
            self._images, queues = self._all_images()
            entry = changes.end_switch(shard, self._images | queues).encode()
            for follower in self._attached():
                follower.feed.put(entry)
        return shard

    def _attached(self) -> list[Follower]:
        return [follower for follower in self.followers if follower.is_attached]

    def _send_images(self) -> None:
        if self._attached():
            self._edits, images, queues = self._shard.job.images(self._edits)
            own = {self._shard.kind: self._shard.image()}
            self._send_difference((images or self._images) | own, queues)

    def _send_difference(self, images: dict[str, Image], queues: dict[str, Image]) -> None:
        sent, self._images = self._images, images
        if queues or images != sent:
            changed = {key: image for key, image in images.items() if sent.get(key) != image}
            gone = [key for key in sent if key not in images]
            entry = command("note_images", changed=changed | queues, gone=gone).encode()
            for follower in self._attached():
                follower.feed.put(entry)

    def _prepare(self) -> None:
        for follower in self._attached():
            if follower.credit < 0:
                self._await_credit(follower)
            follower.feed.await_backlog(_BACKLOG if follower.is_awaited else _LOOSE_BACKLOG)
        with self._imaging:
            self._send_images()

    def _await_credit(self, follower: Follower) -> None:
        with self.monitor.lock:
            self.monitor.wait(lambda: follower.credit >= 0, _CREDIT_SECONDS)

    def _read(self, change: Change) -> Sequel | None:
        if not (followers := self._attached()):
            return None
        for follower in followers if change.target.kind == "move" else ():
            if not follower.is_complete:
                follower.feed.end(RESIZING)
        wanting = [follower for follower in followers if not follower.lacks(change.target)]

        def send(described: Command | None, error: Exception | None = None) -> None:
            origin = change.origin
            noted = {"applied": (*origin, origin.units if error else ())} if origin else {}
            entry = described and described.encode(**noted)
            for follower in followers:
                if entry and follower in wanting:
                    self._send(follower, entry, may_hold=change.target.kind in _OF_TABLES)
                elif noted:
                    follower.feed.put(command("nothing").encode(**noted))

        if changes.is_update(change):  # it goes first, since the kernel uses up the gradients
            slab, (update,) = change.target, change.arguments
            is_kept = all(each.means.get(slab.number) is update.gradients for each in wanting)
            send(changes.describe_update(change, is_kept=is_kept) if wanting else None)
            return lambda _, error: send(changes.failure_of(slab), error) if error else None
        finish = changes.describe(change) if wanting else lambda *_: None
        return lambda result, error: send(finish(result, bool(error)), error)

    def _send_mean(
        self, trial: tuple[int, int], unit: Unit, mean: Mean, earlier: Mean | None
    ) -> None:
        """So a backup can commit a trial whose trainer has died, and a commit sends little."""
        basis = earlier and earlier.update.gradients
        followers = [
            f for f in self.followers if f.is_awaited and (not basis or f.means.get(unit) is basis)
        ]
        if followers:
            self._prepare()
            entry = changes.describe_mean(mean, earlier).encode(trial=trial)
            for follower in followers:
                follower.feed.put(entry)
                follower.means[unit] = mean.update.gradients

    def _send(self, follower: Follower, entry: Entry, *, may_hold: bool) -> None:
        if may_hold and follower.held is not None:
            with self.monitor.lock:
                if follower.held is not None:
                    follower.held.append(entry)
                    follower.credit -= entry.size
                    return
        follower.feed.put(entry)

    def _confirm(self) -> None:
        with self._imaging:
            self._send_images()
        with self.monitor.lock:
            due = [(each, each.feed.count) for each in self.followers if each.is_awaited]
            self.monitor.wait(
                lambda: (
                    all(each.feed.applied >= count or not each.is_awaited for each, count in due)
                    and self._is_current()
                )
            )
        if self._is_closed:
            raise UnavailableError("this daemon is no longer the shard's primary")
