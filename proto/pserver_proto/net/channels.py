"""A gRPC channel to one shard, as clients and other shards use it."""

import re
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf.message import Message

from pserver_proto import service_pb2_grpc
from pserver_proto.errors import DeniedError, PServerError, UnavailableError, from_wire
from pserver_proto.limits import MAX_MESSAGE_BYTES
from pserver_proto.net.addresses import Address
from pserver_proto.net.credentials import Credentials

SERVICE = "pserver.v1.ParameterServer"
TOKEN_KEY = "authorization"
BOOT_KEY = "pserver-boot"
LAYOUT_KEY = "pserver-layout"

COMMON_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # Pings find a frozen or unreachable peer, which would hold a call for ever.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CHANNEL_OPTIONS = [
    *COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A restarted shard must be found at once, even while other channels are backing off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
]


class Channel:
    """Calls raise PServerError, and UnavailableError where a retry may help.

    With a `boot_id`, only the daemon that has this boot id answers.
    """

    def __init__(
        self,
        address: Address,
        credentials: Credentials,
        boot_id: str = "",
        layout: int | None = None,
    ) -> None:
        self.address, self.boot_id, self.credentials = address, boot_id, credentials
        target = f"dns:///{address}"  # or a host named "unix" would be taken for a scheme
        self.tls = credentials.loaded_tls
        if self.tls:
            secrets = grpc.ssl_channel_credentials(*self.tls.pems)
            self._channel = grpc.secure_channel(target, secrets, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.ParameterServerStub(self._channel)  # type: ignore[no-untyped-call]
        self.use_layout(layout)

    def use_layout(self, layout: int | None) -> None:
        """Only a shard of the layout with this number takes later calls. resize.proto has more."""
        token, self.layout = self.credentials.token, layout
        metadata = {TOKEN_KEY: token and f"Bearer {token}", BOOT_KEY: self.boot_id}
        metadata[LAYOUT_KEY] = None if layout is None else str(layout)
        self._metadata = tuple((key, value) for key, value in metadata.items() if value)

    def duplicate(self) -> "Channel":
        """One to the same daemon, with a connection of its own."""
        return Channel(self.address, self.credentials, self.boot_id, self.layout)

    def call(self, method: str, request: Message, timeout: float) -> Any:
        try:
            return getattr(self._stub, method)(request, timeout=timeout, metadata=self._metadata)
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None

    def is_serving(self, timeout: float) -> bool:
        """What the standard health check says of the daemon."""
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        try:
            stub = health_pb2_grpc.HealthStub(self._channel)
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=timeout)
        except grpc.RpcError as error:
            raise self.translate(error) from None
        return bool(reply.status == reply.SERVING)

    def attend(self, heartbeats: Iterator[Message]) -> Any:
        """The Attend stream. Pass what iterating it raises to `translate`."""
        return self._open(self._stub.Attend, heartbeats)

    def exchange(self, frames: Iterator[bytes]) -> Any:
        """The Exchange stream, of serialised Frames."""
        return self._open(self._channel.stream_stream(f"/{SERVICE}/Exchange"), frames)

    def _open(self, method: Any, requests: Iterator[Any]) -> Any:
        try:
            return method(requests, metadata=self._metadata)
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None

    def translate(self, error: Exception) -> PServerError:
        if not isinstance(error, grpc.RpcError):  # gRPC raises ValueError once closed
            return UnavailableError(f"the channel to {self.address} is closed")
        code, details = error.code(), error.details() or ""
        if code == grpc.StatusCode.UNAVAILABLE and _TLS_REFUSAL.search(details):
            return DeniedError(
                f"TLS with {self.address} failed: {self._cause(details)} ({details})"
            )
        if code == grpc.StatusCode.UNAVAILABLE and _HUNG_UP.search(details):
            from pserver_proto.net.tls_refusals import refusal  # ssl is slow to import

            if reason := refusal(self.address, self.credentials.tls):
                return DeniedError(f"TLS with {self.address} failed: {reason}")
        if code in _TRANSIENT:
            return UnavailableError(f"{self.address} does not answer ({details})")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return PServerError(f"{self.address} is not a pserver shard ({details})")
        return from_wire(code.value[0], details)

    def _cause(self, details: str) -> str:
        """Of a TLS refusal that gRPC has described so."""
        authority = self.credentials.tls and self.credentials.tls.ca
        if "WRONG_VERSION_NUMBER" in details:
            return "it does not use TLS; pass tls=False, or start it with --tls-cert"
        if re.search("Hostname Verification|not in peer certificate", details):
            return f"its certificate does not name {self.address.host}; dial a name that it has"
        if "certificate has expired" in details:
            return "its certificate, or its authority's, has expired"
        if re.search("issuer certificate|self.signed", details):
            return (
                f"{authority or 'no authority of this system'} {'has not' if authority else 'has'} "
                "signed its certificate; give the right authority, to a client as TLS(ca=...) "
                "and to a shard that calls another as --tls-ca"
            )
        return (self.tls and self.tls.problem) or "a certificate was refused"

    def close(self) -> None:
        self._channel.close()


# Only gRPC's error text tells a refused TLS handshake from a lost connection.
_TLS_REFUSAL = re.compile(
    "CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verification|not in peer certificate"
    "|ALERT_(UNKNOWN_CA|BAD_CERTIFICATE|CERTIFICATE_)|CERTIFICATE_REQUIRED"
    "|create security handshaker"
)
_HUNG_UP = re.compile("failed to connect.*(Socket closed|reset by peer|Broken pipe)")

# gRPC reports a connection that is cut in mid-message as any of these.
_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}
