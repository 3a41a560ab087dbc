"""A direct lane's socket under TLS, with the certificates and checks of the gRPC channel."""

import socket
import ssl
from collections.abc import Iterable
from typing import Any

from pserver_proto.net.credentials import TLS, read_pem
from pserver_proto.parsing import parse_path

_RECORD_BYTES = 16 << 10


class TlsSocket(ssl.SSLSocket):
    """It has the calls that lanes make on a plain socket. Only `shutdown` may come from a second
    thread.

    No record has bytes of two frames, so none waits in OpenSSL once a frame has been read whole.
    """

    read_ahead = _RECORD_BYTES + 256  # of a record that has not arrived whole

    def sendmsg(self, buffers: Iterable[Any], *_: Any) -> int:  # type: ignore[override]
        sent, write = 0, self.write
        try:
            for buffer in buffers:
                while buffer:
                    sent += (count := write(buffer))
                    buffer = buffer[count:]
        except (ssl.SSLWantWriteError, ssl.SSLWantReadError):
            if not sent:
                raise BlockingIOError from None
        return sent

    def recvmsg_into(self, buffers: Iterable[Any], *_: Any) -> tuple[int]:  # type: ignore[override]
        received, read = 0, self.read
        try:
            for buffer in buffers:
                while buffer:
                    count: Any = read(_RECORD_BYTES, buffer)
                    if not count:
                        return (received,)
                    received, buffer = received + count, buffer[count:]
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            if not received:
                raise BlockingIOError from None
        return (received,)

    def recv_into(self, buffer: Any, *_: Any, **__: Any) -> int:
        return self.recvmsg_into([buffer])[0]

    def recv(self, size: int = 1024, flags: int = 0) -> bytes:
        try:
            return self.read(size)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None

    def shutdown(self, how: int) -> None:
        socket.socket.shutdown(self, how)  # SSLSocket's own would go on in plain text


def _context(protocol: Any, tls: TLS) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.sslsocket_class, context.minimum_version = TlsSocket, ssl.TLSVersion.TLSv1_2
    if authority := read_pem(tls.ca):
        context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
    if tls.cert and tls.key:
        context.load_cert_chain(parse_path(tls.cert), parse_path(tls.key), password="")
    return context


def for_daemon(tls: TLS) -> ssl.SSLContext:
    """With `tls.ca`, it admits only callers whose certificate that authority has signed."""
    context = _context(ssl.PROTOCOL_TLS_SERVER, tls)
    context.verify_mode = ssl.CERT_REQUIRED if tls.ca else ssl.CERT_NONE
    context.num_tickets = 0  # no session is ever resumed
    return context


def secure(connection: socket.socket, tls: TLS, host: str) -> socket.socket:
    """Raises OSError unless the daemon's certificate is trusted, is valid, and names `host`."""
    context = _context(ssl.PROTOCOL_TLS_CLIENT, tls)
    if not tls.ca:
        context.load_default_certs()
    return context.wrap_socket(connection, server_hostname=host)
