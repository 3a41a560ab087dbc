"""`pserver serve`: one shard, with its listeners and its housekeeping, from start to exit."""

import logging
import secrets
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pserver.checkpoints.coordinator import Checkpointer
from pserver.checkpoints.participant import disk_errors
from pserver.checkpoints.restore import restore
from pserver.checkpoints.store import Store
from pserver.direct_lanes import LaneServer, listen_tcp
from pserver.memory import Budget
from pserver.service import Service
from pserver.settings import Settings
from pserver.shard import Shard
from pserver_optimizers.devices import open_device
from pserver_proto.addresses import Address
from pserver_proto.channels import COMMON_OPTIONS, SERVICE, Credentials
from pserver_proto.errors import InvalidArgumentError, PServerError
from pserver_proto.limits import MAX_LANES, MAX_TRAINERS
from pserver_proto.placement import Place

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# Waiting calls each keep a thread. A call that found none would queue, and might be the very one
# that they wait for, so past this number calls are refused. Threads are made on demand.
_MAX_CALLS = MAX_LANES + 3 * MAX_TRAINERS


def serve(settings: Settings) -> int:
    """Run until SIGTERM or SIGINT. Returns the exit status."""
    server, address = _bind_grpc(settings)
    lanes = LaneServer(_listen(Address(address.host, settings.lane_port)))
    shard, store = _open_shard(settings)
    checkpointer = Checkpointer(shard, store, Credentials(), keep=settings.keep)
    server.add_generic_rpc_handlers([Service(shard, lanes, checkpointer).handlers()])
    _add_health_and_reflection(server)

    signals: list[int] = []  # an Event's lock could be held when the handler runs
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    stopping, stopped = threading.Event(), threading.Event()
    threading.Thread(target=_tick, args=(shard, stopped), daemon=True).start()
    if settings.checkpoint_every:
        arguments = settings.checkpoint_every, stopping
        threading.Thread(target=checkpointer.save_regularly, args=arguments, daemon=True).start()
    lanes.start(shard)
    server.start()
    print(f"{shard.place} is listening on {address}", flush=True)  # launchers read this line

    while not signals:
        time.sleep(_TICK_SECONDS)
    log.info("stopping on %s", signal.Signals(signals[0]).name)
    stopping.set()
    saved = checkpointer.save_last()
    stopped.set()
    shard.gate.close()
    lanes.close()
    server.stop(grace=0.1).wait()
    return 0 if saved else 1


def _tick(shard: Shard, stopped: threading.Event) -> None:
    while not stopped.wait(_TICK_SECONDS):
        shard.gate.tick()


def _listen(address: Address) -> socket.socket:
    try:
        return listen_tcp(address)
    except OSError as error:
        raise PServerError(f"cannot listen on {address}: {error.strerror}") from None


def _bind_grpc(settings: Settings) -> tuple[grpc.Server, Address]:
    _listen(settings.listen).close()  # gRPC would not say why it cannot
    ping_timeout = int(max(20, 2 * settings.lease) * 1000)  # never cut a lease short
    options = dict(COMMON_OPTIONS) | {
        "grpc.so_reuseport": 0,
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.http2.max_ping_strikes": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.keepalive_timeout_ms": ping_timeout,
        "grpc.http2.ping_timeout_ms": ping_timeout,
    }
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CALLS),
        options=list(options.items()),
        maximum_concurrent_rpcs=_MAX_CALLS,
    )
    try:
        port = server.add_insecure_port(str(settings.listen))
    except RuntimeError:
        raise PServerError(f"cannot listen on {settings.listen}") from None
    return server, Address(settings.listen.host, port)


def _open_shard(settings: Settings) -> tuple[Shard, Store | None]:
    try:
        device = open_device(settings.device)
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from None
    place = Place(settings.index, settings.shards)
    shard = Shard(
        place,
        device,
        Budget(),
        boot=secrets.token_hex(8),
        lease=settings.lease,
        cluster=settings.cluster,
    )
    if settings.checkpoint_dir is None:
        return shard, None
    store = Store(settings.checkpoint_dir)
    with disk_errors(f"cannot use {store.root} for checkpoints"):
        store.root.mkdir(parents=True, exist_ok=True)
        if checkpoint := store.choose(settings.restore):
            restore(shard, checkpoint)
    return shard, store


def _add_health_and_reflection(server: grpc.Server) -> None:
    servicer = health.HealthServicer()
    for name in ("", SERVICE):
        servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    reflection.enable_server_reflection(
        [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
