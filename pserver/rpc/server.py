"""A daemon's gRPC server: who is let in, and what answers before there is a shard."""

import hmac
import logging
import math
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pserver.flags import Settings
from pserver.rpc.handlers import Admit, Context, handlers_for, refusal
from pserver_proto import service_pb2 as pb
from pserver_proto.errors import DeniedError, PServerError, StateError, UnavailableError
from pserver_proto.limits import MAX_LANES, MAX_TRAINERS
from pserver_proto.model.placement import Place
from pserver_proto.net.addresses import Address, listen_tcp
from pserver_proto.net.channels import BOOT_KEY, COMMON_OPTIONS, SERVICE, TOKEN_KEY
from pserver_proto.net.tls_files import read_pem

log = logging.getLogger(__name__)

# Waiting calls each keep a thread. A call that found none would queue, and might be the very one
# that they wait for, so past this number calls are refused. Threads are made on demand.
_MAX_CALLS = MAX_LANES + 3 * MAX_TRAINERS
_OPEN_TO_ALL = f"/{health.SERVICE_NAME}/Check"
_STATUS = f"/{SERVICE}/Status"
_DENIAL_LOG_SECONDS = 10.0
_STOP_SECONDS = 2.0  # if gRPC's own thread has died, it never reports the stop
_HEALTH = health_pb2.HealthCheckResponse


class _Serving(NamedTuple):
    """A call must see all of these at one time."""

    boot_id: str = ""
    handlers: Mapping[str, Any] = {}
    backup_of: Place | None = None


class RpcServer(grpc.ServerInterceptor):
    """Every call passes `intercept_service` before a byte of its request is parsed."""

    def __init__(self, settings: Settings) -> None:
        self.job_ended = threading.Event()
        self.denied = 0
        self._settings = settings
        token = settings.credentials.token
        self._bearer = token and f"Bearer {token}".encode()
        self._denial_logged_at = -math.inf
        self._constant = handlers_for(self)  # whatever the daemon's role
        self._serving = _Serving()
        self._started = False
        self._server = grpc.server(
            ThreadPoolExecutor(_MAX_CALLS),
            interceptors=[self],
            options=_options(settings.lease),
            maximum_concurrent_rpcs=_MAX_CALLS,
        )
        self.address = self._bind(settings.listen)
        self._health = health.HealthServicer()
        self._health.set(SERVICE, _HEALTH.NOT_SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def _bind(self, listen: Address) -> Address:
        listen_tcp(listen).close()  # unlike gRPC, this says why an address cannot be bound
        settings, target = self._settings, str(listen)
        try:
            if not settings.tls_cert:
                return Address(listen.host, self._server.add_insecure_port(target))
            pair: Any = read_pem(settings.tls_key), read_pem(settings.tls_cert)
            authority = read_pem(settings.tls_client_ca)
            secrets = grpc.ssl_server_credentials([pair], authority, bool(authority))
            return Address(listen.host, self._server.add_secure_port(target, secrets))
        except RuntimeError:
            from pserver_proto.net.tls_contexts import CallerContext  # ssl is slow to import

            problem = CallerContext(settings.served_tls).problem
            raise PServerError(f"cannot listen on {listen}{problem and ': '}{problem}") from None

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._server.start()

    def offer(self, service: object) -> None:
        """Let calls through to a service that needs no shard."""
        self._constant = self._constant | handlers_for(service)

    def open(
        self,
        service: object,
        boot_id: str,
        *others: object,
        confirm: Callable[[], None] = lambda: None,
        admit: Admit = lambda *_: None,
    ) -> None:
        """Let calls through to a shard's services. `confirm` is the shard's."""
        tables = [handlers_for(each, confirm, admit) for each in (service, *others)]
        self._serving = _Serving(boot_id, ChainMap(*tables))
        self._health.set(SERVICE, _HEALTH.SERVING)
        self.start()

    def open_as_backup(self, service: object, boot_id: str, place: Place) -> None:
        self._serving = _Serving(boot_id, handlers_for(service), place)

    def close(self) -> None:
        """Go back to answering as a spare."""
        self._serving = _Serving()
        self._health.set(SERVICE, _HEALTH.NOT_SERVING)

    def stop(self) -> None:
        self._server.stop(grace=0.1).wait(_STOP_SECONDS)

    def End(self, request: pb.EndRequest, _: Context) -> pb.EndResponse:
        if request.cluster != self._settings.label:
            raise StateError("this daemon belongs to another job")
        self.job_ended.set()
        return pb.EndResponse()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        method, metadata = details.method, dict(details.invocation_metadata)
        if self._bearer and method != _OPEN_TO_ALL:
            shown = str(metadata.get(TOKEN_KEY, "")).encode(errors="replace")
            if not hmac.compare_digest(shown, self._bearer):
                return refusal(partial(self._denial, "a wrong token" if shown else "no token"))
        if not method.startswith(f"/{SERVICE}/"):
            return continuation(details)
        boot_id, handlers, backup_of = self._serving
        # The address of a claim may have passed to another daemon since the caller read it.
        if boot_id and metadata.get(BOOT_KEY, boot_id) != boot_id:
            return refusal(lambda _: UnavailableError("another daemon has this address now"))
        if method in self._constant:
            return self._constant[method]
        if not boot_id:
            return refusal(lambda _: UnavailableError("it is a spare, or is still starting"))
        if backup_of and BOOT_KEY not in metadata and method != _STATUS:
            return refusal(partial(self._refusal_as_backup, backup_of))
        return handlers.get(method)

    def _refusal_as_backup(self, place: Place, _: Context) -> PServerError:
        return StateError(
            f"{self.address} is a backup of {place}, and serves no client. List the primaries, "
            "use etcd, or use a client of release 0.2.0 or later, which finds the primary"
        )

    def _denial(self, what: str, context: Context) -> PServerError:
        self.denied += 1
        if time.monotonic() - self._denial_logged_at > _DENIAL_LOG_SECONDS:
            self._denial_logged_at = time.monotonic()
            log.warning("refused %s, which had %s (%d so far)", context.peer(), what, self.denied)
        return DeniedError(f"the call had {what}; pass the job's token, or set PSERVER_TOKEN")


def _options(lease: float) -> list[tuple[str, int]]:
    ping_timeout = int(min(max(20, 2 * lease), 1e6) * 1000)  # never cut a lease short
    options = dict(COMMON_OPTIONS) | {
        "grpc.so_reuseport": 0,
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.http2.max_ping_strikes": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.keepalive_timeout_ms": ping_timeout,
        "grpc.http2.ping_timeout_ms": ping_timeout,
    }
    return list(options.items())
