"""Serving one shard, with its housekeeping, until the daemon stops or is replaced."""

import logging
import threading
from contextlib import ExitStack, suppress

from pserver.checkpoints.coordinator import Checkpointer
from pserver.checkpoints.damage import DamageNotes
from pserver.checkpoints.files import storage_errors
from pserver.checkpoints.markers import Marker
from pserver.checkpoints.startup import go_on_in, record_definitions, start_from
from pserver.exit_when_done import ExitWhenDone, tell_of_the_end
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter
from pserver.rpc.service import Service
from pserver.runtime.process import TICK_SECONDS, Process, in_background
from pserver.runtime.roles import Role
from pserver.shard.shard import Shard
from pserver_proto.errors import PServerError, UnavailableError
from pserver_proto.net.deadline import logging_long_wait

log = logging.getLogger(__name__)

FENCED = 3  # the exit status of a daemon that was replaced
_EXPIRY_SECONDS = 0.2


class Serving:
    """`cleanup` ends with it."""

    def __init__(self, process: Process, shard: Shard, cleanup: ExitStack) -> None:
        self._process, self._shard, self._cleanup = process, shard, cleanup
        self._marker: Marker | None = None
        self._takeover: threading.Event | None = None  # set once the checkpoint folder knows of it

    def restore(self, *, was_spare: bool) -> None:
        if directory := self._process.directory:
            name = self._process.settings.restore
            if name and was_spare:
                log.warning("a spare goes on from the newest checkpoint, and not from %r", name)
                name = None
            with storage_errors(f"cannot use {directory.root} for checkpoints"):
                notes = DamageNotes(directory.root)
                self._marker = start_from(directory, name, self._shard, notes, self._cleanup)

    def take_over(self) -> None:
        """In place of `restore`, for a shard that was a backup's."""
        if directory := self._process.directory:
            self._takeover = threading.Event()
            record_definitions(directory, self._shard)

    def _follow_takeover(self, checkpointer: Checkpointer, done: threading.Event) -> None:
        """Trainers do not wait for this, since the disk may be slow."""
        directory = checkpointer.participant.directory
        checkpointer.release_holds()
        try:
            self._marker = go_on_in(directory, self._shard, self._cleanup)
        except (OSError, PServerError) as error:
            log.error("cannot note the takeover in %s: %s", directory.root, error)
        done.set()

    def run(self, role: Role, *servicers: object) -> int:
        """Returns the daemon's exit status. `servicers` have further RPCs."""
        process, shard = self._process, self._shard
        settings, directory = process.settings, process.directory
        checkpointer = Checkpointer(
            shard, directory, settings.credentials, role.peers, keep=settings.keep
        )
        reporter = Reporter(shard, directory, role.protection)
        stopping, stopped = threading.Event(), threading.Event()
        self._cleanup.callback(shard.close)
        self._cleanup.callback(stopped.set)
        self._cleanup.callback(stopping.set)
        in_background(_tick, shard, reporter, stopped)
        in_background(_expire_loads, shard, stopped)
        in_background(_expire_rows, shard, stopping)
        if self._takeover:
            in_background(self._follow_takeover, checkpointer, self._takeover)
        if settings.checkpoint_every:
            in_background(checkpointer.save_regularly, settings.checkpoint_every, stopping)
        if settings.exit_when_done:
            in_background(self._end_when_done, ExitWhenDone(shard, checkpointer), role, stopping)
        if process.metrics:
            process.metrics.shard = reporter, checkpointer
        sessions = Sessions(shard, reporter.traffic)
        process.lanes.serve(sessions)
        service = Service(shard, sessions, process.lanes, checkpointer, reporter)
        process.server.open(service, shard.boot_id, *servicers, confirm=shard.confirm)
        process.announce(shard.place)

        process.wait(lambda: checkpointer.fenced or role.is_replaced)
        if checkpointer.fenced or role.is_replaced:
            log.error(
                "fenced: another daemon has taken over %s, so this one gives it up", shard.place
            )
            return FENCED
        log.info("stopping %s", process.reason_to_stop())
        if process.is_cut_short and role.hand_over():
            log.info("a backup has taken over %s", shard.place)
            return 0
        stopping.set()
        return 0 if self._save_last(checkpointer) else 1

    def _save_last(self, checkpointer: Checkpointer) -> bool:
        shard = self._shard
        with logging_long_wait(log, "all shards to write the last checkpoint"):
            if self._takeover:
                self._takeover.wait()
            saved = (
                checkpointer.save_last() if self._process.is_cut_short else checkpointer.finish()
            )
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
