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

from pserver.attendance import Attendants
from pserver.checkpoints.coordinator import Checkpointer, Peer
from pserver.checkpoints.participant import disk_errors
from pserver.checkpoints.restore import restore
from pserver.checkpoints.store import Store
from pserver.direct_lanes import LaneServer, listen_tcp
from pserver.ending import Ending, tell_of_the_end
from pserver.front import Front
from pserver.memory import Budget, default_limit
from pserver.service import Service
from pserver.settings import Settings
from pserver.shard import Shard
from pserver.status import Reporter
from pserver_optimizers.devices import open_device
from pserver_proto.addresses import Address
from pserver_proto.errors import InvalidArgumentError, StateError
from pserver_proto.placement import Place

if TYPE_CHECKING:
    from pserver.metrics import Metrics
    from pserver.tenancy import Tenancy

log = logging.getLogger(__name__)

FENCED = 3  # the exit status of a daemon that was replaced
_TICK_SECONDS = 0.05


def serve(settings: Settings) -> int:
    """Run until a signal, the end of the job, or a takeover. Returns the exit status."""
    with suppress(ValueError, OSError):  # the usual 1,024 files are too few for 1,024 trainers
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as cleanup:
        return _Daemon(settings, cleanup).run()


class _Daemon:
    """Whatever a setting can get wrong fails in the constructor, and not when a spare is needed."""

    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self._settings, self._cleanup = settings, cleanup
        self._signals: list[int] = []  # an Event's lock could be held when the handler runs
        self._tenancy: Tenancy | None = None
        self._front = Front(settings)
        cleanup.callback(self._front.stop)
        host = self._front.address.host
        encrypted = settings.tls_cert is not None  # then only gRPC may cross a network
        self._lanes = LaneServer(
            None if encrypted else listen_tcp(Address(host, settings.lane_port))
        )
        cleanup.callback(self._lanes.close)
        self._metrics: Metrics | None = None
        if settings.metrics_port is not None:
            from pserver import metrics

            self._metrics = metrics.Metrics(self._front, Address(host, settings.metrics_port))
            log.info("metrics are at http://%s/metrics", self._metrics.address)
        try:
            self._device = open_device(settings.device)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self._store = Store(settings.checkpoint_dir) if settings.checkpoint_dir else None
        if self._store:
            with disk_errors(f"cannot use {self._store.root} for checkpoints"):
                self._store.root.mkdir(parents=True, exist_ok=True)

    def run(self) -> int:
        settings = self._settings
        if settings.is_exposed:
            log.warning("--insecure: anyone who reaches %s can use this job", self._front.address)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))
            # Or one that came while Python winds down would replace the exit status.
            self._cleanup.callback(signal.signal, number, signal.SIG_IGN)
        if not settings.etcd:
            return self._serve(
                Place(settings.index or 0, settings.shards or 1), secrets.token_hex(8)
            )

        from pserver.tenancy import Tenancy

        recorded = self._store.latest_revision if self._store else lambda _: 0
        self._front.start()
        tenancy = self._tenancy = Tenancy(settings, self._front.address, recorded)
        self._cleanup.callback(tenancy.release)
        if self._metrics:
            self._metrics.tenancy = tenancy
        self._wait(lambda: tenancy.won or tenancy.was_spare or tenancy.failure)
        if tenancy.was_spare:
            self._announce("a spare")
            self._wait(lambda: tenancy.won)
        if tenancy.failure:
            raise tenancy.failure
        if not tenancy.won or self._reason_to_stop():
            log.info("stopping %s", self._reason_to_stop())
            return 0
        return self._serve(*tenancy.won)

    def _announce(self, role: object) -> None:
        print(f"{role} is listening on {self._front.address}", flush=True)  # launchers read it

    def _reason_to_stop(self) -> str | None:
        if self._signals:
            return f"on {signal.Signals(self._signals[0]).name}"
        if self._settings.exit_when_done and self._front.job_ended.is_set():
            return "because the job is done"
        return None

    def _wait(self, condition: Callable[[], object]) -> None:
        while not self._reason_to_stop() and not condition():
            time.sleep(_TICK_SECONDS)

    def _serve(self, place: Place, boot: str) -> int:
        settings, store = self._settings, self._store
        shard = self._open_shard(place, boot)
        attendants = Attendants(shard)
        checkpointer = Checkpointer(
            shard, store, settings.credentials, lambda: self._peers(shard), keep=settings.keep
        )
        reporter = Reporter(shard, store)
        stopping, stopped = threading.Event(), threading.Event()
        self._cleanup.callback(shard.gate.close)
        self._cleanup.callback(stopped.set)
        _in_background(_tick, shard, reporter, stopped)
        if settings.checkpoint_every:
            _in_background(checkpointer.save_regularly, settings.checkpoint_every, stopping)
        if settings.restore:
            _in_background(checkpointer.save_once_trained, stopping)
        if settings.exit_when_done:
            ending = Ending(shard, attendants, checkpointer)
            _in_background(self._end_when_done, ending, shard, stopping)
        if self._metrics:
            self._metrics.shard = reporter, checkpointer
        self._lanes.start(shard, reporter.traffic)
        self._front.open(Service(shard, attendants, self._lanes, checkpointer, reporter), boot)
        self._announce(place)

        self._wait(lambda: self._is_replaced(checkpointer))
        stopping.set()
        if self._is_replaced(checkpointer):
            log.error("fenced: another daemon has taken over %s, so this one stops", place)
            return FENCED
        log.info("stopping %s", self._reason_to_stop())
        saved = checkpointer.save_last() if self._signals else checkpointer.is_saved()
        return 0 if saved else 1

    def _is_replaced(self, checkpointer: Checkpointer) -> bool:
        return checkpointer.fenced or bool(self._tenancy and self._tenancy.successor)

    def _open_shard(self, place: Place, boot: str) -> Shard:
        settings, store = self._settings, self._store
        budget = Budget(settings.max_memory or default_limit(snapshots=store is not None))
        shard = Shard(
            place, self._device, budget, boot=boot, lease=settings.lease, cluster=settings.label
        )
        if store:
            name = settings.restore
            if name and self._tenancy and self._tenancy.was_spare:
                log.warning("a spare goes on from the newest checkpoint, and not from %r", name)
                name = None
            with disk_errors(f"cannot use {store.root} for checkpoints"):
                store.take_over(place.shard, boot)
                if checkpoint := store.choose(name):
                    restore(shard, checkpoint)
        return shard

    def _peers(self, shard: Shard) -> list[Peer]:
        """All shards by index."""
        if not self._tenancy:
            addresses = shard.peers.best(shard.job_id, self._settings.credentials)
            if not addresses:
                raise StateError("no client has told this shard the other shards' addresses yet")
            return [(address, "") for address in addresses]
        claims, indices = self._tenancy.claims, range(shard.place.shards)
        if missing := [index for index in indices if index not in claims]:
            raise StateError(f"no daemon has claimed shard {missing[0]} yet")
        return [claims[index] for index in indices]

    def _end_when_done(self, ending: Ending, shard: Shard, stopping: threading.Event) -> None:
        while not ending.is_ripe():
            if stopping.wait(_TICK_SECONDS):
                return
        others = dict(enumerate(shard.peers.best(shard.job_id, self._settings.credentials)))
        if self._tenancy:
            claims = self._tenancy.claims.items()
            others = {i: claim.address for i, claim in claims if i < shard.place.shards}
        others.pop(shard.place.shard, None)
        spares = self._tenancy.spares if self._tenancy else []
        tell_of_the_end([*spares, *others.values()], shard.cluster, self._settings.credentials)
        self._front.job_ended.set()


def _in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _tick(shard: Shard, reporter: Reporter, stopped: threading.Event) -> None:
    while not stopped.wait(_TICK_SECONDS):
        shard.gate.tick()
        reporter.sample()
