"""Why a daemon hangs up on a new connection. gRPC sends no TLS alert, so a refusal looks like a
proxy with nothing behind it, until a handshake of our own shows the difference."""

import socket
import ssl

from pserver_proto.net.addresses import Address
from pserver_proto.net.tls_files import TLS
from pserver_proto.parsing import parse_path

_PROBE_SECONDS = 2.0
_PROBES = 2  # a daemon that dies may also hang up after a handshake, but only once
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def refusal(address: Address, tls: TLS | None) -> str | None:
    """What the daemon objects to, and the way out. None if nothing shows that it does."""
    try:
        if tls is None:
            _handshake(address, TLS()).close()
            return "it wants TLS; pass tls=, or set PSERVER_TLS_CA"
        if not all(_hangs_up(address, tls) for _ in range(_PROBES)):
            return None
    except OSError:
        return None
    if tls.cert is None:
        return (
            "it wants a client certificate; pass tls=TLS(cert=..., key=...), "
            "or set PSERVER_TLS_CERT and PSERVER_TLS_KEY"
        )
    return (
        f"it refuses the client certificate {tls.cert}; "
        "use one that its --tls-client-ca has signed, that has not expired, "
        "and whose extendedKeyUsage, if it has one, includes clientAuth"
    )


def _hangs_up(address: Address, tls: TLS) -> bool:
    """In TLS 1.3 the client's handshake ends before the server has checked its certificate."""
    with _handshake(address, tls) as connection:
        try:
            connection.sendall(_HTTP2_PREFACE)
            return not connection.recv(1)
        except (ConnectionError, ssl.SSLError):
            return True


def _handshake(address: Address, tls: TLS) -> ssl.SSLSocket:
    """The server is not verified: that is gRPC's task, and no secret is sent here."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    if tls.cert and tls.key:
        context.load_cert_chain(parse_path(tls.cert), parse_path(tls.key), password="")
    with socket.create_connection(address, _PROBE_SECONDS) as connection:
        return context.wrap_socket(connection, server_hostname=address.host)
