"""The few calls that pserver makes on etcd, through the JSON gateway of etcd 3.4 and later.

Each call has a connection of its own, so none goes stale or outlives a fork. No proxy is used.
"""

import base64
import http.client
import json
import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from pserver_proto.errors import DeniedError, InvalidArgumentError, UnavailableError
from pserver_proto.net.addresses import Address
from pserver_proto.net.credentials import read_secret
from pserver_proto.net.tls_files import TLS, tls_from_variables
from pserver_proto.parsing import parse_path

_CALL_SECONDS = 2.0
_MAX_REPLY_BYTES = 64 << 20
_REFUSALS = (3, 7, 9, 16)  # the status codes with which etcd refuses a user, a password or a token
_OLD_TOKEN = "revision in header is old"  # a refusal to which etcd 3.4.16 gives no such code
_CUT = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_NO_LOGINS = "authentication is not enabled"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_BROKEN = (OSError, http.client.HTTPException, *_MALFORMED)

T = TypeVar("T")
_Json = dict[str, Any]


@dataclass(frozen=True)
class Access:
    """The credentials for etcd."""

    tls: TLS | None = None
    user: str | None = None
    password: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.user is None) != (self.password is None):
            raise InvalidArgumentError(
                "PSERVER_ETCD_USER and PSERVER_ETCD_PASSWORD (or its file) must be set together"
            )

    @classmethod
    def from_variables(cls) -> Self:
        return cls(
            tls_from_variables("PSERVER_ETCD"),
            os.environ.get("PSERVER_ETCD_USER") or None,
            read_secret("PSERVER_ETCD_PASSWORD"),
        )


class Entry(NamedTuple):
    value: str
    revision: int  # of its last change
    lease: int


class Etcd:
    """Calls try each endpoint once, then raise UnavailableError or DeniedError."""

    def __init__(self, endpoints: Sequence[Address], access: Access) -> None:
        self.endpoints = list(endpoints)  # the one that answered last comes first
        self.local_host = ""  # the local address of the last connection to etcd
        self._access = access
        self._context = access.tls and _tls_context(access.tls)
        self._token, self._has_logged_in = "", False

    def read(self, prefix: str) -> tuple[int, dict[str, Entry]]:
        """The store's revision, and every key that starts with `prefix`."""
        return self._call("kv/range", _span(prefix), _entries)

    def put(self, values: Mapping[str, tuple[str, int]], unchanged: Mapping[str, int]) -> None:
        """Write each (value, lease), if all keys in `unchanged` are still at those revisions.

        An absent key has revision 0, and lease 0 is none.
        """
        compare = [
            {"key": _encode(key), "target": "MOD", "mod_revision": revision}
            for key, revision in unchanged.items()
        ]
        puts = [
            {"request_put": {"key": _encode(key), "value": _encode(value), "lease": lease}}
            for key, (value, lease) in values.items()
        ]
        self._call("kv/txn", {"compare": compare, "success": puts}, dict)

    def delete(self, key: str) -> None:
        self._call("kv/deleterange", {"key": _encode(key)}, dict)

    def grant(self, seconds: int) -> int:
        return self._call("lease/grant", {"TTL": seconds}, lambda reply: int(reply["ID"]))

    def renew(self, lease: int) -> bool:
        """Whether the lease was still alive."""
        return self._call("lease/keepalive", {"ID": lease}, lambda r: int(r.get("TTL", 0)) > 0)

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", {"ID": lease}, dict)

    def wait_for_change(self, prefix: str, revision: int, seconds: float) -> None:
        """Returns when a key may have changed since `revision`, or after that long."""
        request = {"create_request": _span(prefix) | {"start_revision": revision + 1}}
        try:
            with (
                suppress(TimeoutError),
                self._post(self.endpoints[0], "watch", request, seconds) as response,
            ):
                if _next_message(response).get("canceled"):
                    raise ValueError("the watch was refused")
                _next_message(response)  # events, or news that the revision was compacted
        except _BROKEN as error:
            raise UnavailableError(f"cannot watch etcd at {self.endpoints[0]} ({error})") from None

    def _call(self, path: str, body: _Json, parse: Callable[[Any], T]) -> T:
        problems, endpoints = [], self.endpoints
        kind: type[DeniedError | UnavailableError] = DeniedError  # if every endpoint refuses
        for position, endpoint in enumerate(endpoints):
            try:
                reply = parse(self._call_as_user(endpoint, path, body))
            except (DeniedError, *_BROKEN) as error:
                if isinstance(error, DeniedError | ssl.SSLError) and not isinstance(error, _CUT):
                    problems.append(f"etcd at {endpoint} refuses access ({error})")
                else:
                    problems.append(f"etcd at {endpoint} does not answer ({error})")
                    kind = UnavailableError
            else:
                self.endpoints = endpoints[position:] + endpoints[:position]
                return reply
        raise kind("; ".join(problems))

    def _call_as_user(self, endpoint: Address, path: str, body: _Json) -> _Json:
        """A token is dropped after any failure. etcd refuses one that has expired, but never
        answers one that is newer than its data, as after a restore from a snapshot."""
        if self._token:
            try:
                return self._ask(endpoint, path, body)
            except (DeniedError, *_BROKEN) as error:
                self._token = ""
                if not isinstance(error, DeniedError):
                    raise
        if self._access.user:
            self._log_in(endpoint)
        return self._ask(endpoint, path, body)

    def _log_in(self, endpoint: Address) -> None:
        login = {"name": self._access.user, "password": self._access.password}
        try:
            self._token = self._ask(endpoint, "auth/authenticate", login).get("token", "")
        except DeniedError as error:
            # At the start this is a wrong setting. Later, etcd has lost its data and its users.
            if not (self._has_logged_in and _NO_LOGINS in str(error)):
                raise
        self._has_logged_in = True

    def _ask(self, endpoint: Address, path: str, body: _Json) -> _Json:
        with self._post(endpoint, path, body, _CALL_SECONDS) as response:
            return _next_message(response)

    @contextmanager
    def _post(
        self, endpoint: Address, path: str, body: _Json, timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        connection = (
            http.client.HTTPSConnection(*endpoint, timeout=timeout, context=self._context)
            if self._context
            else http.client.HTTPConnection(*endpoint, timeout=timeout)
        )
        # With this header an etcd member that has no leader fails at once, and the next is tried.
        headers = {"Grpc-Metadata-hasleader": "true"}
        if self._token:
            headers["Authorization"] = self._token
        with closing(connection):
            connection.request("POST", f"/v3/{path}", json.dumps(body).encode(), headers)
            self.local_host = connection.sock.getsockname()[0]
            with connection.getresponse() as response:
                yield response


def _next_message(response: http.client.HTTPResponse) -> _Json:
    """Read a reply, or a stream's next message. etcd leaves out the fields that are zero."""
    line = response.readline(_MAX_REPLY_BYTES)
    message = json.loads(line) if line.startswith(b"{") else {}
    for reply in (message.get("result"), message):
        if isinstance(reply, dict) and isinstance(reply.get("header"), dict):
            return reply
    error = message["error"] if isinstance(message.get("error"), dict) else message
    text = error.get("message") or f"HTTP {response.status} {line[:100]!r}"
    if error.get("code", error.get("grpc_code")) in _REFUSALS or _OLD_TOKEN in text:
        raise DeniedError(text)
    raise ValueError(text)


def _entries(reply: Any) -> tuple[int, dict[str, Entry]]:
    return int(reply["header"].get("revision", 0)), {
        _decode(item["key"]): Entry(
            _decode(item.get("value", "")), int(item["mod_revision"]), int(item.get("lease", 0))
        )
        for item in reply.get("kvs", ())
    }


def _tls_context(tls: TLS) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca and parse_path(tls.ca))
        if tls.cert:
            context.load_cert_chain(parse_path(tls.cert), parse_path(tls.key), password="")
    except OSError as error:
        raise InvalidArgumentError(f"cannot use the files of {tls} for etcd: {error}") from None
    # Python 3.13 sets this flag, and then refuses authorities that gRPC and etcdctl accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _span(prefix: str) -> _Json:
    return {"key": _encode(prefix), "range_end": _encode(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decode(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")
