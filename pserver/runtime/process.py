"""What a daemon has whatever its role: listeners, a device, a checkpoint folder and signals."""

import gc
import logging
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from pserver.checkpoints.directory import CheckpointDir
from pserver.checkpoints.files import storage_errors
from pserver.discovery.file_records import FileLayouts
from pserver.discovery.layouts import JobLayout, Layouts
from pserver.flags import Settings
from pserver.lanes.direct import LaneServer
from pserver.rpc.server import RpcServer
from pserver.shard.shard import Shard
from pserver.storage.memory import Budget, default_limit
from pserver.threads import ThreadWatch
from pserver_optimizers.devices import open_device
from pserver_proto.errors import InvalidArgumentError, UnavailableError
from pserver_proto.files.stores import StoreError
from pserver_proto.net.addresses import Address, listen_tcp

if TYPE_CHECKING:
    from pserver.monitoring.metrics import Metrics

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
_FREEING_SECONDS = 2.0


class Process:
    """Whatever a setting can get wrong fails in the constructor, and not when a spare is needed."""

    def __init__(self, settings: Settings, threads: ThreadWatch, cleanup: ExitStack) -> None:
        self.settings, self._threads = settings, threads
        self._signals: list[int] = []  # an Event's lock could be held when the handler runs
        self.shards = weakref.WeakSet[Shard]()  # those that still take memory
        self.server = RpcServer(settings)
        cleanup.callback(self.server.stop)
        if settings.credentials.loaded_tls:  # also so that its files are read now
            asked = "a certificate" if settings.tls_client_ca else "no certificate"
            log.info("TLS is on, and callers need %s (--tls-client-ca)", asked)
        host = self.server.address.host
        self.lanes = _lane_server(settings, host)
        cleanup.callback(self.lanes.close)
        self.metrics: Metrics | None = None
        if settings.metrics_port is not None:
            from pserver.monitoring import metrics

            address = Address(host, settings.metrics_port)
            self.metrics = metrics.Metrics(address, lambda: self.server.denied)
            log.info("metrics are at http://%s/metrics", self.metrics.address)
        try:
            self._device = open_device(settings.device_to_open)
        except ValueError as error:
            raise InvalidArgumentError(str(error)) from None
        self.directory: CheckpointDir | None = None
        if settings.checkpoint_dir:
            self.directory = CheckpointDir(settings.checkpoint_dir)
            with storage_errors(f"cannot use {self.directory.root} for checkpoints"):
                self.directory.create()
        elif settings.checkpoint_every not in (0, Settings.checkpoint_every):
            log.warning("--checkpoint-every has no effect without --checkpoint-dir")
        self.memory = settings.max_memory or default_limit(snapshots=self.directory is not None)
        if settings.is_exposed:
            log.warning("--insecure: anyone who reaches %s can use this job", self.server.address)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))
            # Ignore signals while Python exits, or one would replace the exit status.
            cleanup.callback(signal.signal, number, signal.SIG_IGN)

    def new_shard(self, index: int, boot_id: str, layout: JobLayout) -> Shard:
        settings, place = self.settings, layout.places[index]
        budget, lease, cluster = Budget(self.memory), settings.lease, settings.label
        shard = Shard(place, self._device, budget, boot_id=boot_id, lease=lease, cluster=cluster)
        if settings.etcd or settings.records:
            shard.layout = layout.number
            shard.joins = layout.pending if layout.is_joining(index) else ""
        self.shards.add(shard)
        return shard

    def open_layouts(self, start: JobLayout) -> Layouts | None:
        """None if the job cannot be resized."""
        settings = self.settings
        if settings.etcd:
            from pserver.discovery.etcd_layouts import EtcdLayouts

            return EtcdLayouts(settings, start)
        return FileLayouts(settings.records, settings.shards or 1) if settings.records else None

    def serve_nothing(self) -> None:
        self.server.close()
        self.lanes.serve(None)
        if self.metrics:
            self.metrics.shard = self.metrics.backup = None

    def free_memory(self) -> None:
        """The next shard needs it. A shard has cycles, and its threads take a moment to end."""
        deadline = time.monotonic() + _FREEING_SECONDS

        def collect() -> bool:
            gc.collect()
            return not self.shards or time.monotonic() > deadline

        self.wait(collect)

    def recorded_revision(self, index: int) -> int:
        try:
            return self.directory.latest_revision(index) if self.directory else 0
        except StoreError as error:
            raise UnavailableError(str(error)) from None

    def announce(self, role: object) -> None:
        print(f"{role} is listening on {self.server.address}", flush=True)  # launchers read it

    @property
    def is_cut_short(self) -> bool:
        return bool(self._signals or self._threads.death)

    def reason_to_stop(self) -> str | None:
        if self._signals:
            return f"on {signal.Signals(self._signals[0]).name}"
        if self.settings.exit_when_done and self.server.job_ended.is_set():
            return "because the job is done"
        if self._threads.death:
            return f"because a thread has died of {self._threads.death!r}"
        return None

    def wait(self, condition: Callable[[], object], seconds: float = TICK_SECONDS) -> None:
        """Until the condition holds, or there is a reason to stop."""
        while not self.reason_to_stop() and not condition():
            time.sleep(seconds)


def _lane_server(settings: Settings, host: str) -> LaneServer:
    tls = None
    if settings.tls_cert:
        from pserver_proto.net.tls_contexts import for_daemon  # ssl is slow to import

        try:
            tls = for_daemon(settings.served_tls)
        except OSError as error:  # gRPC has taken the files, and serves with them
            log.warning("other hosts get no direct lane, and must use gRPC: %s", error)
            return LaneServer(None)
    return LaneServer(listen_tcp(Address(host, settings.lane_port)), tls, settings.rdma_device)


def in_background(function: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
