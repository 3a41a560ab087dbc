"""The --metrics-port server. It asks for no token, so it shows counts and times, never names."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import ThreadingHTTPServer
from typing import Protocol

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pserver.checkpoints.coordinator import Checkpointer
from pserver.monitoring.status import Reporter
from pserver_proto.net.addresses import Address, listen_tcp
from pserver_proto.status_pb2 import Protection, ShardStatus

_IDLE_SECONDS = 10.0
_OF_TABLES: list[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, str]] = [
    (GaugeMetricFamily, "rows", "stored_rows", "A table's rows"),
    (GaugeMetricFamily, "bytes", "bytes", "A table's memory"),
    (CounterMetricFamily, "admissions", "admissions", "Rows that were created"),
    (CounterMetricFamily, "evictions", "evictions", "Rows that went because of max_rows"),
    (CounterMetricFamily, "expiries", "expiries", "Rows that went because of ttl"),
]


class _Handler(MetricsHandler):
    timeout = _IDLE_SECONDS

    def handle(self) -> None:
        with suppress(ConnectionError):  # a scraper or a probe may hang up at any time
            super().handle()


class EtcdUser(Protocol):
    @property
    def in_touch(self) -> bool: ...

    @property
    def spares(self) -> list[Address]: ...


class Metrics(Collector):
    """Reads values only when scraped, so a step pays nothing. The daemon sets the public fields."""

    def __init__(self, where: Address, denied_calls: Callable[[], int]) -> None:
        self.etcd: EtcdUser | None = None
        self.backup: Callable[[], ShardStatus] | None = None
        self.shard: tuple[Reporter, Checkpointer] | None = None
        self._denied_calls = denied_calls
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        handler = _Handler.factory(registry)
        # Left to bind by itself, the server would look its own name up in DNS.
        server = ThreadingHTTPServer(where, handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listen_tcp(where)
        self.address = Address(where.host, server.socket.getsockname()[1])
        threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()

    def collect(self) -> Iterator[Metric]:
        yield _gauge("serving", self.shard is not None, "1 on a shard, 0 on a spare or a backup")
        yield _counter("denied_calls", self._denied_calls(), "Calls with a wrong or missing token")
        if etcd := self.etcd:
            yield _gauge("etcd_reachable", etcd.in_touch, "Whether etcd answers")
            yield _gauge("spares", len(etcd.spares), "The job's spares")
        if shard := self.shard:
            yield from _of_shard(*shard)
        elif status := self.backup and self.backup():
            yield _gauge("shard_index", status.index, "Which shard this is")
            yield from _of_copies(status.protection)


def _of_copies(protection: Protection) -> Iterator[Metric]:
    backups = protection.backups
    lag = max((backup.lag_seconds for backup in backups), default=0)
    yield _gauge("is_backup", bool(protection.primary), "1 on a backup, 0 on a primary")
    yield _gauge("epoch", protection.epoch, "It rises with each takeover and rollback")
    yield _gauge("backups_wanted", protection.wanted, "--backups")
    yield _gauge("backups_in_sync", sum(b.in_sync for b in backups), "On a backup, only itself")
    yield _gauge("backup_lag_seconds", lag, "The age of the oldest change that a backup lacks")


def _of_shard(reporter: Reporter, checkpointer: Checkpointer) -> Iterator[Metric]:
    status = reporter.status()
    staleness = max((trainer.staleness for trainer in status.trainers), default=0)
    yield _gauge("shard_index", status.index, "Which shard this is")
    if status.HasField("protection"):
        yield from _of_copies(status.protection)
    yield _gauge("version", status.version, "The job's count of updates")
    yield _counter("updates", reporter.updates, "Updates that this daemon has applied")
    yield _gauge("lost_updates", status.lost, "Updates lost over all of this shard's restores")
    yield _gauge("trainers", len(status.trainers), "Trainers in the job")
    yield _gauge("staleness", staleness, "Pushes between the fastest and the slowest trainer")
    yield _gauge("memory_bytes", status.memory_bytes, "Weights, tables and optimizer state")
    yield _gauge("memory_limit_bytes", status.memory_limit_bytes, "--max-memory")
    yield _gauge("table_rows", sum(status.table_rows.values()), "Rows of all embedding tables")
    for kind, field, name, meaning in _OF_TABLES:
        family = kind(f"pserver_table_{name}", meaning, labels=["table"])
        for table in status.tables.values():
            family.add_metric([table.label], getattr(table, field))
        yield family
    yield _counter("received_bytes", status.received_bytes, "Payloads received on lanes")
    yield _counter("sent_bytes", status.sent_bytes, "Payloads sent on lanes")
    steps = CounterMetricFamily(
        "pserver_step_seconds", "Time of pushes and pulls, summed over lanes", labels=["phase"]
    )
    for phase in status.step_seconds.DESCRIPTOR.fields:
        steps.add_metric([phase.name], getattr(status.step_seconds, phase.name))
    yield steps
    if status.HasField("checkpoint"):
        yield _gauge(
            "checkpoint_age_seconds", status.checkpoint.age_seconds, "The newest checkpoint's age"
        )
    yield _counter("checkpoints", checkpointer.saves, "Checkpoints that shard 0 has completed")
    yield _counter("checkpoint_failures", checkpointer.failures, "Checkpoints that have failed")


def _gauge(name: str, value: float, meaning: str) -> Metric:
    return GaugeMetricFamily(f"pserver_{name}", meaning, value)


def _counter(name: str, value: float, meaning: str) -> Metric:
    return CounterMetricFamily(f"pserver_{name}", meaning, value)
