"""A shard's part in resizes, and how it learns their outcome from the layout record."""

import enum
import threading
import time
from contextlib import suppress

from pserver.checkpoints.coordinator import Checkpointer
from pserver.discovery.layouts import Layouts
from pserver.flags import Settings
from pserver.resizing.move import Move
from pserver.resizing.participant import Participant
from pserver.resizing.resizer import Daemons, Resizer
from pserver.shard.shard import Shard
from pserver_proto.errors import PServerError

_POLL_SECONDS, _QUIET_SECONDS = 0.02, 2.0  # between readings during a resize, and otherwise
_IDLE_SECONDS = 0.2  # until it notices that a move has begun


class Outcome(enum.Enum):
    SWITCH = enum.auto()  # to the successor of its move
    RETIRE = enum.auto()  # the other shards have all that it held
    START_OVER = enum.auto()  # it holds nothing of the layout in force


class Resizing:
    """`move` is one that a takeover has left open."""

    def __init__(
        self,
        shard: Shard,
        layouts: Layouts,
        checkpointer: Checkpointer,
        daemons: Daemons,
        settings: Settings,
        move: Move | None,
    ) -> None:
        def lacks_backups() -> bool:
            own = daemons.protection()
            return own is not None and sum(backup.in_sync for backup in own.backups) < own.wanted

        self.outcome: Outcome | None = None  # until then, the shard goes on as it is
        self.participant = Participant(shard, settings.credentials, lacks_backups, move)
        self.resizer = Resizer(shard, layouts, self.participant, checkpointer, daemons, settings)
        self._shard, self._layouts = shard, layouts

    def watch(self, stopped: threading.Event) -> None:
        due, seconds = 0.0, 0.0
        while not self.outcome and not stopped.wait(seconds):
            latest = self._layouts.latest
            is_open = self.participant.move or (latest and latest.pending)
            if is_open or time.monotonic() > due:
                self._read()
                due = time.monotonic() + _QUIET_SECONDS
            seconds = _POLL_SECONDS if is_open else _IDLE_SECONDS

    def settle(self) -> bool:
        """End any open move, unless it has committed. False if the record is out of reach."""
        if not self.outcome and (move := self.participant.move):
            with suppress(PServerError):
                self._layouts.abort(move.id)
            self._read()
        return bool(self.outcome or not self.participant.move)

    def _read(self) -> None:
        shard, participant, earlier = self._shard, self.participant, self.participant.move
        try:
            layout = self._layouts.read()
            if shard.place.shard == 0 and layout.pending not in ("", self.resizer.running):
                layout = self._layouts.abort(layout.pending)  # its coordinator has gone
        except PServerError:
            if earlier:
                participant.end(earlier, unless_prepared=True)
            return
        if (move := participant.move) and move.id == layout.committed:
            self.outcome = Outcome.SWITCH if move.successor else Outcome.RETIRE
        elif layout.number > (shard.layout or 0) or shard.joins not in ("", layout.pending):
            self.outcome = Outcome.START_OVER
        elif earlier and earlier.id != layout.pending:
            participant.end(earlier)

    def follow_up(self, move: Move) -> None:
        """After its switch."""
        if self._shard.place.shard == 0:
            told = move.trainers, range(move.shard.place.shards, self._shard.place.shards)
            threading.Thread(target=self.resizer.pass_on_departures, args=told, daemon=True).start()
            with suppress(PServerError):  # whoever has asked for the resize gets the error
                self.resizer.finish()
