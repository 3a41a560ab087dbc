"""`pserver serve`: one shard, with its listeners and its housekeeping, from start to exit."""

import logging
import resource
import secrets
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from pserver.checkpoints.coordinator import Checkpointer, Peer
from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.markers import Marker
from pserver.checkpoints.participant import disk_errors
from pserver.checkpoints.restore import start_from
from pserver.exit_when_done import ExitWhenDone, tell_of_the_end
from pserver.flags import Settings
from pserver.lanes.direct import LaneServer
from pserver.lanes.session import Sessions
from pserver.monitoring.status import Reporter
from pserver.rpc.server import RpcServer
from pserver.rpc.service import Service
from pserver.shard.shard import Shard
from pserver.storage.memory import Budget, default_limit
from pserver.threads import ThreadWatch
from pserver_optimizers.devices import open_device
from pserver_proto.errors import InvalidArgumentError, StateError, UnavailableError
from pserver_proto.model.placement import Place
from pserver_proto.net.addresses import Address, listen_tcp
from pserver_proto.net.deadline import logging_long_wait

if TYPE_CHECKING:
    from pserver.discovery.registration import Registration
    from pserver.monitoring.metrics import Metrics

log = logging.getLogger(__name__)

FENCED = 3  # the exit status of a daemon that was replaced
_TICK_SECONDS = 0.05
_EXPIRY_SECONDS = 0.2


def serve(settings: Settings) -> int:
    """Run until a signal, the job's end, a takeover or a thread's death. Returns the status."""
    with suppress(ValueError, OSError):  # the usual 1,024 files are too few for 1,024 trainers
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ThreadWatch() as threads, ExitStack() as cleanup:
        return _Daemon(settings, threads, cleanup).run()


class _Daemon:
    """Whatever a setting can get wrong fails in the constructor, and not when a spare is needed."""

    def __init__(self, settings: Settings, threads: ThreadWatch, cleanup: ExitStack) -> None:
        self._settings, self._threads, self._cleanup = settings, threads, cleanup
        self._signals: list[int] = []  # an Event's lock could be held when the handler runs
        self._registration: Registration | None = None
        self._server = RpcServer(settings)
        cleanup.callback(self._server.stop)
        host = self._server.address.host
        # Under TLS, only gRPC may cross a network.
        tcp = None if settings.tls_cert else listen_tcp(Address(host, settings.lane_port))
        self._lanes = LaneServer(tcp)
        cleanup.callback(self._lanes.close)
        self._metrics: Metrics | None = None
        if settings.metrics_port is not None:
            from pserver.monitoring import metrics

            address = Address(host, settings.metrics_port)
            self._metrics = metrics.Metrics(address, lambda: self._server.denied)
            log.info("metrics are at http://%s/metrics", self._metrics.address)
        try:
            self._device = open_device(settings.device)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self._directory: CheckpointDir | None = None
        self._marker: Marker | None = None
        if settings.checkpoint_dir:
            self._directory = CheckpointDir(settings.checkpoint_dir)
            with disk_errors(f"cannot use {self._directory.root} for checkpoints"):
                self._directory.create()
        elif settings.checkpoint_every not in (0, Settings.checkpoint_every):
            log.warning("--checkpoint-every has no effect without --checkpoint-dir")

    def run(self) -> int:
        settings = self._settings
        if settings.is_exposed:
            log.warning("--insecure: anyone who reaches %s can use this job", self._server.address)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))
            # Ignore signals while Python exits, or one would replace the exit status.
            self._cleanup.callback(signal.signal, number, signal.SIG_IGN)
        if not settings.etcd:
            place = Place(settings.index or 0, settings.shards or 1)
            return self._serve(place, secrets.token_hex(8))

        from pserver.discovery.registration import Registration

        recorded = self._directory.latest_revision if self._directory else lambda _: 0
        self._server.start()
        registration = self._registration = Registration(settings, self._server.address, recorded)
        self._cleanup.callback(registration.release)
        if self._metrics:
            self._metrics.registration = registration
        self._wait(lambda: registration.won or registration.was_spare or registration.failure)
        if registration.was_spare:
            self._announce("a spare")
            self._wait(lambda: registration.won)
        if registration.failure:
            raise registration.failure
        if not registration.won or self._reason_to_stop():
            log.info("stopping %s", self._reason_to_stop())
            return 0
        return self._serve(*registration.won)

    def _announce(self, role: object) -> None:
        print(f"{role} is listening on {self._server.address}", flush=True)  # launchers read it

    def _reason_to_stop(self) -> str | None:
        if self._signals:
            return f"on {signal.Signals(self._signals[0]).name}"
        if self._settings.exit_when_done and self._server.job_ended.is_set():
            return "because the job is done"
        if self._threads.death:
            return f"because a thread has died of {self._threads.death!r}"
        return None

    def _wait(self, condition: Callable[[], object]) -> None:
        while not self._reason_to_stop() and not condition():
            time.sleep(_TICK_SECONDS)

    def _serve(self, place: Place, boot_id: str) -> int:
        settings, directory = self._settings, self._directory
        shard = self._open_shard(place, boot_id)
        checkpointer = Checkpointer(
            shard, directory, settings.credentials, lambda: self._peers(shard), keep=settings.keep
        )
        reporter = Reporter(shard, directory)
        stopping, stopped = threading.Event(), threading.Event()
        self._cleanup.callback(shard.close)
        self._cleanup.callback(stopped.set)
        _in_background(_tick, shard, reporter, stopped)
        _in_background(_expire_rows, shard, stopping)
        if settings.checkpoint_every:
            _in_background(checkpointer.save_regularly, settings.checkpoint_every, stopping)
        if settings.exit_when_done:
            ending = ExitWhenDone(shard, checkpointer)
            _in_background(self._end_when_done, ending, shard, stopping)
        if self._metrics:
            self._metrics.shard = reporter, checkpointer
        sessions = Sessions(shard, reporter.traffic)
        self._lanes.start(sessions)
        self._server.open(Service(shard, sessions, self._lanes, checkpointer, reporter), boot_id)
        self._announce(place)

        self._wait(lambda: self._is_replaced(checkpointer))
        stopping.set()
        if self._is_replaced(checkpointer):
            log.error("fenced: another daemon has taken over %s, so this one stops", place)
            return FENCED
        log.info("stopping %s", self._reason_to_stop())
        with logging_long_wait(log, "all shards to write the last checkpoint"):
            is_cut_short = self._signals or self._threads.death
            saved = checkpointer.save_last() if is_cut_short else checkpointer.finish()
        if self._marker and saved:
            has_no_trainer_heard = self._marker.has_early_rows and not shard.job.initialized
            if not shard.has_unreported_loss and not has_no_trainer_heard:
                self._marker.remove()
        return 0 if saved else 1

    def _is_replaced(self, checkpointer: Checkpointer) -> bool:
        return checkpointer.fenced or bool(self._registration and self._registration.successor)

    def _open_shard(self, place: Place, boot_id: str) -> Shard:
        settings, directory = self._settings, self._directory
        budget = Budget(settings.max_memory or default_limit(snapshots=directory is not None))
        lease, cluster = settings.lease, settings.label
        shard = Shard(place, self._device, budget, boot_id=boot_id, lease=lease, cluster=cluster)
        if directory:
            name = settings.restore
            if name and self._registration and self._registration.was_spare:
                log.warning("a spare goes on from the newest checkpoint, and not from %r", name)
                name = None
            with disk_errors(f"cannot use {directory.root} for checkpoints"):
                self._marker = start_from(directory, name, shard, self._cleanup)
        return shard

    def _peers(self, shard: Shard) -> list[Peer]:
        """All shards by index."""
        if self._registration:
            return list(self._registration.all_claims())
        if addresses := self._addresses(shard):
            return [(address, "") for address in addresses]
        raise StateError("no client has told this shard the other shards' addresses yet")

    def _addresses(self, shard: Shard) -> list[Address]:
        return shard.peers.best(shard.job.report().job_id, self._settings.credentials)

    def _end_when_done(self, ending: ExitWhenDone, shard: Shard, stopping: threading.Event) -> None:
        while not ending.is_due():
            if stopping.wait(_TICK_SECONDS):
                return
        others = dict(enumerate(self._addresses(shard)))
        if self._registration:
            claims = self._registration.claims.items()
            others = {i: claim.address for i, claim in claims if i < shard.place.shards}
        others.pop(shard.place.shard, None)
        spares = self._registration.spares if self._registration else []
        tell_of_the_end([*spares, *others.values()], shard.cluster, self._settings.credentials)
        self._server.job_ended.set()


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _tick(shard: Shard, reporter: Reporter, stopped: threading.Event) -> None:
    while not stopped.wait(_TICK_SECONDS):
        shard.uptime.tick()
        shard.job.tick()
        shard.loads.expire()
        reporter.sample()


def _expire_rows(shard: Shard, stopping: threading.Event) -> None:
    """Unlike `_tick`, this waits while a checkpoint copies the shard."""
    with suppress(UnavailableError):  # the shard has closed meanwhile
        while not stopping.wait(_EXPIRY_SECONDS):
            shard.definitions.expire_rows()
