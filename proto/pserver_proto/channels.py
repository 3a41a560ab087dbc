"""A gRPC channel to one shard, as clients and other shards use it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from pserver_proto import service_pb2_grpc
from pserver_proto.addresses import Address
from pserver_proto.errors import InvalidArgumentError, PServerError, UnavailableError, from_wire
from pserver_proto.limits import MAX_MESSAGE_BYTES

SERVICE = "pserver.v1.ParameterServer"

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
    # A restarted shard must be found at once, whatever other channels have met.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.dns_min_time_between_resolutions_ms", 500),
]


@dataclass(frozen=True, kw_only=True)
class TLS:
    """PEM files. `ca` vouches for the other side; without it, the system's authorities do.

    `cert` and `key` identify this side, for mutual TLS.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("a TLS certificate and its key must be given together")


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None

    @classmethod
    def for_client(cls, token: str | None, tls: TLS | bool | None) -> "Credentials":
        if not isinstance(tls, TLS | bool | None):
            raise InvalidArgumentError(f"tls must be True or a trainer_client.TLS, not {tls!r}")
        token = os.environ.get("PSERVER_TOKEN") if token is None else token
        return cls(token, TLS() if tls is True else tls or None)


def read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the TLS file {path}: {error.strerror}") from None


class Channel:
    """Calls raise PServerError, and UnavailableError where a retry may help."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = address
        target = f"dns:///{address}"  # or a host named "unix" would be taken for a scheme
        if tls := credentials.tls:
            secrets = grpc.ssl_channel_credentials(*map(read_pem, (tls.ca, tls.key, tls.cert)))
            self._channel = grpc.secure_channel(target, secrets, _CHANNEL_OPTIONS)
        else:
            self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.ParameterServerStub(self._channel)  # type: ignore[no-untyped-call]
        token = credentials.token
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()

    def call(self, method: str, request: Message, timeout: float) -> Any:
        try:
            return getattr(self._stub, method)(request, timeout=timeout, metadata=self._metadata)
        except (grpc.RpcError, ValueError) as error:
            raise self.translate(error) from None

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
        if code in _TRANSIENT:
            return UnavailableError(f"{self.address} does not answer ({details})")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return PServerError(f"{self.address} is not a pserver shard ({details})")
        return from_wire(code.value[0], details)

    def close(self) -> None:
        self._channel.close()


# gRPC reports a connection that is cut in mid-message as any of these.
_TRANSIENT = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
    grpc.StatusCode.INTERNAL,
}
