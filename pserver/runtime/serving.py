"""Serving one shard, with its housekeeping, until the daemon stops or is replaced."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from pserver.checkpoints.coordinator import Checkpointer
from pserver.checkpoints.damage import DamageNotes
from pserver.checkpoints.files import storage_errors
from pserver.checkpoints.markers import Marker
from pserver.checkpoints.startup import go_on_in, record_definitions, start_from
from pserver.discovery.layouts import JobLayout
from pserver.exit_when_done import ExitWhenDone, tell_of_the_end
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter
from pserver.resizing.move import Move
from pserver.resizing.outcomes import Outcome, Resizing
from pserver.rpc.admission import Admission
from pserver.rpc.resizing import ResizeService
from pserver.rpc.service import Service
from pserver.runtime.process import TICK_SECONDS, Process, in_background
from pserver.runtime.roles import Role
from pserver.shard.shard import Shard
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.net.deadline import logging_long_wait

log = logging.getLogger(__name__)

FENCED = 3  # the exit status of a daemon that was replaced
GIVEN_UP = -1  # in place of an exit status: the daemon must start over, with no state
_SWITCH = -2
_EXPIRY_SECONDS = 0.2


class Serving:
    """`layout` is the one in which the daemon has found its place. `cleanup` ends with it."""

    def __init__(
        self, process: Process, shard: Shard, layout: JobLayout, cleanup: ExitStack
    ) -> None:
        self._process, self._shard, self._cleanup = process, shard, cleanup
        self._layouts = process.open_layouts(layout)
        self._marker: Marker | None = None
        self._notes: DamageNotes | None = None
        self._move: Move | None = None  # that was open at a takeover, or that has committed
        self._goes_on = False  # with a state that no checkpoint gave it
        self._last_move: Move | None = None  # that has made the present shard

    def restore(self, *, was_spare: bool) -> None:
        if (directory := self._process.directory) and not self._shard.joins:
            name = self._process.settings.restore
            if name and was_spare:
                log.warning("a spare goes on from the newest checkpoint, and not from %r", name)
                name = None
            notes = DamageNotes(directory.root, self._shard)
            with storage_errors(f"cannot use {directory.root} for checkpoints"):
                self._marker = start_from(directory, name, self._shard, notes, self._cleanup)
            self._notes = None if name else notes

    def take_over(self, move: Move | None) -> None:
        """In place of `restore`, for a shard that was a backup's."""
        self._move, self._goes_on = move, not self._shard.joins

    def run(self, role: Role, *servicers: object) -> int:
        """Returns the daemon's exit status, or GIVEN_UP. `servicers` have further RPCs."""
        while True:
            with ExitStack() as cleanup:
                status = self._serve(role, servicers, cleanup)
            if status != _SWITCH:
                return status
            self._switch(role)

    def _serve(self, role: Role, servicers: Sequence[object], cleanup: ExitStack) -> int:
        process, shard = self._process, self._shard
        settings, directory = process.settings, process.directory
        cleanup.callback(shard.close)
        checkpointer = Checkpointer(
            shard, directory, settings.credentials, role.peers, keep=settings.keep
        )
        resizing = self._layouts and Resizing(
            shard, self._layouts, checkpointer, role, settings, self._move
        )
        if resizing and self._move:
            process.wait(resizing.settle)
            if (status := self._end_by_layout(resizing, role)) is not None:
                return status
        stopping, stopped, noted = threading.Event(), threading.Event(), threading.Event()
        cleanup.callback(stopped.set)
        cleanup.callback(stopping.set)
        reporter = Reporter(shard, directory, role.protection)
        self._start_housekeeping(role, checkpointer, reporter, stopping, stopped)
        if resizing:
            in_background(resizing.watch, stopped)
            servicers = [*servicers, ResizeService(resizing.resizer, resizing.participant)]
        if directory and self._goes_on:
            record_definitions(directory, shard)
        self._open(checkpointer, reporter, servicers)
        in_background(self._note_start, checkpointer, resizing, noted)

        def is_fenced() -> bool:
            return checkpointer.fenced or role.is_replaced

        notes = self._notes
        process.wait(
            lambda: is_fenced() or (resizing and resizing.outcome) or (notes and notes.must_go_back)
        )
        if is_fenced():
            log.error(
                "fenced: another daemon has taken over %s, so this one gives it up", shard.place
            )
            return FENCED
        if notes and notes.must_go_back:
            role.withdraw()
            return GIVEN_UP
        if not (resizing and resizing.outcome):
            log.info("stopping %s", process.reason_to_stop())
            if process.is_cut_short and role.hand_over():
                log.info("a backup has taken over %s", shard.place)
                return 0
        if resizing and (status := self._end_by_layout(resizing, role)) is not None:
            return status
        stopping.set()
        with logging_long_wait(log, "all shards to write the last checkpoint"):
            noted.wait()
            return 0 if self._save_last(checkpointer) else 1

    def _start_housekeeping(
        self,
        role: Role,
        checkpointer: Checkpointer,
        reporter: Reporter,
        stopping: threading.Event,
        stopped: threading.Event,
    ) -> None:
        shard, settings = self._shard, self._process.settings
        in_background(_tick, shard, reporter, stopped)
        in_background(_expire_loads, shard, stopped)
        in_background(_expire_rows, shard, stopping)
        if settings.checkpoint_every:
            in_background(checkpointer.save_regularly, settings.checkpoint_every, stopping)
        if settings.exit_when_done:
            in_background(self._end_when_done, ExitWhenDone(shard, checkpointer), role, stopping)

    def _open(
        self, checkpointer: Checkpointer, reporter: Reporter, servicers: Sequence[object]
    ) -> None:
        process, shard, notes = self._process, self._shard, self._notes
        if process.metrics:
            process.metrics.shard = reporter, checkpointer
        sessions = Sessions(shard, reporter.traffic)
        process.lanes.serve(sessions)
        service = Service(shard, sessions, process.lanes, checkpointer, reporter)
        admit = Admission(shard, notes.check if notes else bool)
        process.server.open(service, shard.boot_id, *servicers, confirm=shard.confirm, admit=admit)
        process.announce(shard.place)

    def _note_start(
        self, checkpointer: Checkpointer, resizing: Resizing | None, noted: threading.Event
    ) -> None:
        """Trainers do not wait for this, since the disk may be slow."""
        if self._goes_on and not self._last_move:
            checkpointer.release_holds()
        if (directory := self._process.directory) and self._goes_on:
            try:
                self._marker = go_on_in(directory, self._shard, self._cleanup)
            except (OSError, PServerError) as error:
                log.error("cannot note this daemon in %s: %s", directory.root, error)
        noted.set()
        if resizing and self._last_move:
            resizing.follow_up(self._last_move)

    # Resizes

    def _end_by_layout(self, resizing: Resizing, role: Role) -> int | None:
        """What `_serve` returns, unless the shard stays as it is."""
        place, self._move = self._shard.place, None
        if not resizing.settle():
            log.error("the outcome of a resize is out of reach, so any unsaved work is lost")
            return 1
        if resizing.outcome == Outcome.SWITCH:
            self._move = resizing.participant.move
            return _SWITCH
        if resizing.outcome is None:
            return None
        log.info("%s is not part of the job's layout, so this daemon gives it up", place)
        role.withdraw()
        if self._marker and resizing.outcome == Outcome.RETIRE:
            self._marker.remove()
        return GIVEN_UP

    def _switch(self, role: Role) -> None:
        old, move, started = self._shard, self._move, time.monotonic()
        assert move and move.successor
        new = move.successor
        new.boot_id = old.boot_id  # which a takeover may have changed
        self._process.lanes.serve(None)
        self._process.shards.add(new)

        def make() -> Shard:
            old.job.pass_on(new.job, move.job_images)
            return move.switch()

        self._shard, self._move, self._notes, self._goes_on = role.switch(make), None, None, True
        self._last_move = move
        log.info("switched to %s in %.2f s", new.place, time.monotonic() - started)

    def _save_last(self, checkpointer: Checkpointer) -> bool:
        shard = self._shard
        saved = checkpointer.save_last() if self._process.is_cut_short else checkpointer.finish()
        if self._marker and saved:
            has_no_trainer_heard = self._marker.has_early_rows and not shard.job.initialized
            if shard.unreported_loss is None and not has_no_trainer_heard:
                self._marker.remove()
        return saved

    def _end_when_done(self, ending: ExitWhenDone, role: Role, stopping: threading.Event) -> None:
        with suppress(UnavailableError):  # the shard has closed meanwhile
            while not ending.is_due():
                if stopping.wait(TICK_SECONDS):
                    return
            self._shard.confirm()
            credentials = self._process.settings.credentials
            tell_of_the_end(role.others(), self._shard.cluster, credentials)
            self._process.server.job_ended.set()


def _tick(shard: Shard, reporter: Reporter, stopped: threading.Event) -> None:
    """It must never wait for a backup, since a backup's silence is measured in uptime."""
    while not stopped.wait(TICK_SECONDS):
        shard.uptime.tick()
        shard.job.tick()
        reporter.sample()


def _expire_loads(shard: Shard, stopped: threading.Event) -> None:
    with suppress(UnavailableError):  # the shard has closed meanwhile
        while not stopped.wait(_EXPIRY_SECONDS):
            shard.loads.expire()


def _expire_rows(shard: Shard, stopping: threading.Event) -> None:
    """Unlike `_expire_loads`, this waits while a checkpoint copies the shard."""
    with suppress(UnavailableError):  # the shard has closed meanwhile
        while not stopping.wait(_EXPIRY_SECONDS):
            shard.definitions.expire_rows()
